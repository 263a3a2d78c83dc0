"""Two real ranks on gloo, at different log levels."""

import sys
from pathlib import Path

import pytest
import torch
from compile_support import python

TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d")
LOOPBACK = ("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")


@pytest.mark.skipif(not torch.distributed.is_available(), reason="torch has no distributed support")
@pytest.mark.slow
def test_training_stacks_log_as_eager_code_and_train_as_without_log_lines(tmp_path):
    source = Path(__file__).with_name("distributed_job.py").read_text()
    interface = "lo" if sys.platform == "linux" else "lo0"
    python(tmp_path, source, launcher=TORCHRUN + LOOPBACK, GLOO_SOCKET_IFNAME=interface)
    ranks = [torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)]
    assert list(ranks[0]) == ["ddp", "fsdp2", "dtensors", "collective_in_an_argument"]
    for name in ranks[0]:
        if name == "fsdp2" and not hasattr(torch.cpu.Stream, "record_event"):
            continue  # this release has FSDP2 on GPUs only
        for runs in (rank[name] for rank in ranks):
            assert isinstance(runs, dict), runs
            compiled, deleted = runs["compiled"], runs["deleted"]
            assert compiled["log"] == runs["eager"]["log"] != [], name
            torch.testing.assert_close(compiled["results"], deleted["results"], rtol=0, atol=0)
            for count in ("graphs", "breaks"):
                assert compiled[count] == deleted[count], (name, count)
        assert len(ranks[0][name]["compiled"]["log"]) > len(ranks[1][name]["compiled"]["log"])
    for rank, found in enumerate(ranks):
        runs = found["ddp"]
        assert ("block 0 got 100" in runs["compiled"]["log"]) == (rank == 1)
        torch.testing.assert_close(runs["compiled"]["results"], runs["eager"]["results"])
        for runs in (runs for runs in found.values() if "repairs" in runs):
            eager, compiled = runs["repairs"]
            assert compiled["log"] == eager["log"]
            assert ("block 0 clamps" in compiled["log"]) == (rank == 1)
            assert compiled["graphs"] == runs["deleted"]["graphs"]
            torch.testing.assert_close(compiled["results"], eager["results"])
        for runs in (runs for runs in found.values() if "layers" in runs):
            eager, compiled = runs["layers"]
            assert compiled["log"] == eager["log"]
            assert len(eager["log"]) == 2 * 2 * 4  # steps, kinds and blocks
            assert compiled["graphs"] == runs["deleted"]["graphs"]
            torch.testing.assert_close(compiled["results"], runs["deleted"]["results"])
    assert ranks[0]["ddp"]["compiled"]["graphs"] == 4, "DDP did not split the graph"
