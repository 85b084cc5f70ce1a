"""Mistakes that only NCCL shows. Each function puts one into the worker, and a test requires the job to suffer."""

import contextlib
import threading

from torch.distributed import distributed_c10d

from rankguard.worker.frameworks.torch import collectives, communicators, graphs, group, nccl_groups, stream_probe


def abort_unregisters_groups():
    """As torch's own _abort_process_group() does."""
    close = nccl_groups.NcclGroups.close

    def close_and_unregister(self):
        close(self)
        distributed_c10d._update_default_pg(None)
        for table in ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config"):
            getattr(distributed_c10d._world, table).clear()

    nccl_groups.NcclGroups.close = close_and_unregister


def aborts_in_turn():
    def abort(self, backends):
        self._is_aborted = True
        backends = list(backends)[::-1]
        if not self._aborts:
            self._aborts[0] = threading.Thread(target=lambda: [backend.abort() for backend in backends], daemon=True)
            self._aborts[0].start()

    communicators.Communicators.abort = abort


def hand_over_on_the_default_stream():
    group.TorchGroup.passing_stuck_work = lambda self: contextlib.nullcontext()


def graphs_are_not_seen():
    graphs.Graphs.exist = lambda self: False


def graphs_are_kept():
    graphs.Graphs.free = lambda self: False


def sends_are_not_counted():
    collectives.Interceptor.counting_waits = lambda self: contextlib.nullcontext()
    collectives.Interceptor.counting_sends_and_receives = lambda self: contextlib.nullcontext()


def replays_are_not_counted():
    graphs.Graphs._replay = lambda self, replay, graph: replay(graph)


def connects_in_the_main_thread():
    communicators.Communicators._unless_aborted = lambda self, make: make()


def only_frames_show_waiting():
    stream_probe.StreamProbe.is_held_up = lambda self, position: False
