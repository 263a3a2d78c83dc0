"""Two cases of the drill. `nox -s drill` runs them all."""

import pytest
from compile_support import needs_torch
from recorder.drill import drill


@pytest.mark.slow
def test_a_stuck_data_loader_worker_under_ddp(tmp_path):
    outcome = drill.run(tmp_path, "worker", 0, "ddp", "--stalled-after=5")
    assert outcome.verdict == drill.RIGHT
    assert outcome.first["summary"].startswith("rank 0 is behind: it has started ")
    own, others = (place["message"] for place in outcome.first["places"])
    assert "in main (train.py:" in own and own.endswith("waiting for a DataLoader worker")
    assert others.startswith("ranks 1-2 have been in backward (train.py:")


@pytest.mark.slow
@needs_torch("2.9")  # gloo, which stands in for NCCL, keeps no record of collectives before
def test_a_collective_of_another_kind_as_on_nccl(tmp_path):
    outcome = drill.run(tmp_path, "mismatch", 1, "nccl", "--stalled-after=3")
    assert outcome.verdict == drill.RIGHT
    assert outcome.first["summary"] == (
        "rank 1 is out of step: collective 7 is reduce of 16 Float on rank 1, "
        "against all_reduce of 16 Float on ranks 0,2"
    )
