"""What the pure core tells of work that it has not counted."""

from cli.status.test_overview import played, samples_of, status_of

from rankguard.proto import control_pb2 as pb

LOSSES = {("lost_steps_total",), ("lost_seconds_total",), ("goodput_ratio",)}


def test_a_function_with_no_loop_has_no_step_and_no_metrics_of_losses():
    player = played("launch ranks=2", "ranks 0,1 clean has=- own=-", "wait 100s")
    assert (status_of(player).state, [rank.step for rank in status_of(player).ranks]) == ("running", [None, None])
    played("ranks 0,1 resume", "ranks 0,1 return", player=player)
    assert (status_of(player).step, status_of(player).goodput) == (None, None)
    assert not LOSSES & samples_of(player).keys()


def test_a_loss_that_cannot_be_counted_stays_so_under_a_new_controller():
    player = played("job ranks=2", "train to step 45")
    assert samples_of(player).keys() >= LOSSES
    played("rank 1 exits SIGKILL", "rank 1 starts", "rank 0 halts", "ranks 0,1 clean", player=player)
    player.report(0, stage_done=pb.StageDone(stage=pb.REPAIR, unprotected=True))
    played("ranks 0,1 resume", "controller restarts", "train to step 50", player=player)
    job_status = status_of(player)
    assert (job_status.step, job_status.steps_lost, job_status.goodput) == (50, None, None)
    assert not LOSSES & samples_of(player).keys()


def test_work_after_a_loop_that_is_done_again_is_said_and_is_not_goodput():
    player = played("job ranks=2", "wait 10s", "train to step 10")
    for rank in player.ranks:
        player.health(rank, phase=pb.SETUP, warm_steps=-1)
    played("wait 90s", "rank 1 exits SIGKILL", "rank 1 starts", "rank 0 halts", "ranks 0,1 clean", player=player)
    (said,) = player.play("ranks 0,1 resume")
    assert said.endswith("0 steps lost in the job's loops; 90 s of work outside them is done again")
    assert status_of(player).goodput == 0.1
