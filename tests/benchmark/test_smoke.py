"""The benchmark's smoke form runs from end to end. Only its counts are checked, never its times."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).parents[2] / "benchmarks" / "run.py"


def benchmark(*words) -> subprocess.CompletedProcess:
    return subprocess.run([sys.executable, RUN, *words], capture_output=True, text=True)


def counts(workload: dict) -> dict:
    """Graphs, breaks and records delivered, for each contender."""
    entries = dict(workload["contenders"])
    for name in ("plain", "ignore", "reorder"):
        if "Unknown format code" in entries[name].get("error", ""):
            del entries[name]  # on its own, some releases of PyTorch crash on the MLP's f-string
    for name, entry in entries.items():
        assert "error" not in entry, (name, entry)
        assert entry["results_match"] and not entry["records_unexpected"], name
        assert entry["peak_bytes"] > 0 and len(entry["step_seconds"]) == 2, name
    return {name: (e["graphs"], e["breaks"], e["records_delivered"]) for name, e in entries.items()}


@pytest.mark.slow
def test_the_smoke_form(tmp_path):
    pytest.importorskip("transformers", minversion="5")
    result = benchmark("--smoke", "--device", "cpu", "--output", tmp_path)
    assert result.returncode == 0, result.stderr
    results = json.loads((tmp_path / "results.json").read_text(encoding="utf-8"))

    # Three steps, with a record for each of 12 blocks in the MLP, and one for all of BART.
    for name, records in (("mlp-item-small", 36), ("bart-small", 3)):
        found = counts(results["workloads"][name])
        assert found["eager"] == (0, 0, records)
        assert found["deleted"] == found["drop"] == found["no-lines"] == (1, 0, 0)
        assert found["by-hand"] == found["defer"] == (1, 0, records)
        if name == "bart-small" or "plain" in found:
            assert found["plain"][1:] == (1, records)
    mlp = results["workloads"]["mlp-item-small"]
    assert counts(mlp)["custom-op"] == (1, 0, 36)
    if "leaf-function" in mlp["contenders"]:  # older releases have neither
        assert (counts(mlp)["leaf-function"], counts(mlp)["print-op"]) == ((1, 0, 36), (1, 0, 0))
    assert len(mlp["contenders"]["defer"]["cold_compile_seconds"]) == 1

    table = (tmp_path / "results.md").read_text(encoding="utf-8")
    assert table.strip() == result.stdout.strip()
    for contender, is_marked in (("drop", True), ("defer", False)):
        rows = [row for row in table.splitlines() if row.startswith(f"| {contender} ")]
        assert ["LOSES RECORDS" in row for row in rows] == [is_marked] * 2
    assert {"step: defer / by-hand", "import / import logging, wrapt"} <= {
        target["target"] for target in results["targets"]
    }
    if importlib.util.find_spec("matplotlib"):
        assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_an_unknown_workload_is_refused(tmp_path):
    result = benchmark("--workloads", "gpt3", "--output", tmp_path)
    assert result.returncode == 2
    assert "'gpt3' matches none of" in result.stderr and "gpt2-small" in result.stderr
