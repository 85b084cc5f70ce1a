import os

import numpy as np
import pytest

from rankguard.state.memory import handover


class Copy:
    def write(self, move):
        move([np.ones(100, np.uint8)] * 4)


@pytest.mark.parametrize(("ranks", "free", "fits"), [(1, 100, True), (1, 99, False), (3, 300, True), (3, 299, False)])
def test_a_hand_over_leaves_the_hosts_other_ranks_room_or_holds_nothing(monkeypatch, tmp_path, ranks, free, fits):
    monkeypatch.setattr(handover, "_CHECK_BYTES", 100)
    monkeypatch.setattr(handover, "available_memory", lambda: free)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    with (tmp_path / "file").open("w+b") as file:
        place = handover.Handover(file.fileno())
        if fits:
            place.put([Copy()])
        else:
            with pytest.raises(MemoryError):
                place.put([Copy()])
        assert os.fstat(file.fileno()).st_size == (408 if fits else 0)
