"""The fork server with the real driver."""

from launching import JOBS, wait_for, with_path


def test_a_replacement_can_use_its_device_after_rank_0_has_loaded_the_compiler(start, script, device):
    path = script(f"""
        import faults, rankguard, torch
        import torch._inductor.runtime.benchmarking  # it starts the driver in torch 2.11

        @rankguard.resilient
        def train(job):
            for step in job.steps(4):
                faults.at("top", step)
                assert torch.ones(2, device="{device}").sum().item() == 2

        train()
    """)
    run = start(path, faults=[("hold", 0, "top", 2), ("exit", 0, "top", 3)], PYTHONPATH=with_path(JOBS))
    log = run.folder / "logs/scheduler.log"
    wait_for(lambda: log.exists() and "the standby" in log.read_text())  # it starts after the later imports
    (run.folder / "go").touch()
    assert run.wait().assert_finished().blamed() == [("exit", 0)]
    assert not [warning for warning in run.warnings() if "fresh interpreters" in warning]
