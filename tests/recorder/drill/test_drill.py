"""Two cases of the drill. `nox -s drill` runs them all."""

from recorder.drill import drill


def test_a_stuck_data_loader_worker_under_ddp(tmp_path):
    outcome = drill.run(tmp_path, "worker", 0, "ddp", "--stalled-after=5")
    assert outcome.verdict == drill.RIGHT
    assert outcome.first["summary"].startswith("rank 0 is behind: it has started ")
    own, others = (place["message"] for place in outcome.first["places"])
    assert "in main (train.py:" in own and own.endswith("waiting for a DataLoader worker")
    assert others.startswith("ranks 1-2 have been in backward (train.py:")


def test_a_segfault(tmp_path):
    outcome = drill.run(tmp_path, "segfault", 1, "plain")
    assert outcome.verdict == drill.RIGHT
    assert outcome.last["summary"].startswith("rank 1 crashed in augment (train.py:")
