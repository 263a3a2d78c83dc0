"""`run` counts real compilations, in one process and in many."""

import sys

import pytest
from cli.command_line import MODEL, assert_refused, command, execute, rows, write

from compile_safe_log import GraphBreakReport

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def lines_in(path):
    return [item.lineno for item in GraphBreakReport.from_json(path.read_bytes()).breaks]


def test_an_unchanged_program_within_budget(tmp_path):
    write(tmp_path / "train.py", MODEL, "import os; os.chdir('/'); step(torch.ones(2))")
    budget = ["--max-breaks", "1", "--max-logging-breaks", "0"]
    result = command(tmp_path, "run", *budget, "--json", "out/breaks.json", "train.py")

    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert "stepping" in result.stderr.splitlines()
    assert "2 graphs, 1 graph break (0 from logging)" in result.stderr
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["breaks.json"]
    assert lines_in(tmp_path / "out/breaks.json") == [11]


def test_over_budget(tmp_path):
    write(tmp_path / "train.py", MODEL, "step(torch.ones(2))")
    result = command(
        tmp_path, "run", "--max-logging-breaks=0", "train.py", COMPILE_SAFE_LOG_MODE="native"
    )
    assert result.returncode == 3
    assert 'train.py:9 step 1 logging log.warning("stepping")' in rows(result.stderr)
    assert result.stderr.endswith("Over budget: 1 logging break, at most 0 allowed.\n")


def test_a_program_that_turns_dynamo_off_does_not_pass(tmp_path):
    switch = "import os; os.environ['TORCHDYNAMO_DISABLE'] = '1'\n"
    write(tmp_path / "train.py", switch, MODEL, "step(torch.ones(2))")
    result = command(tmp_path, "run", "--max-breaks", "5", "train.py")
    assert result.returncode == 3
    assert "Nothing was compiled" in result.stderr


def test_a_killed_program_leaves_its_report(tmp_path):
    write(tmp_path / "train.py", MODEL, "step(torch.ones(2)); import os; os.kill(os.getpid(), 9)")
    assert command(tmp_path, "run", "--json", "breaks.json", "train.py").returncode == -9
    assert 11 in lines_in(tmp_path / "breaks.json")


def test_a_blind_counter_is_an_error_and_leaves_no_report(tmp_path):
    source = """
        import torch._dynamo.convert_frame as frames
        frames.transform_code_object = frames.transform_code_object.__wrapped__
        step(torch.ones(2))
        """
    write(tmp_path / "train.py", MODEL, source)
    result = command(tmp_path, "run", "--json", "breaks.json", "train.py")
    assert result.returncode == 2
    assert "could not be counted" in result.stderr.splitlines()[-1]
    assert not (tmp_path / "breaks.json").exists()


@pytest.mark.slow
def test_two_ranks_under_torchrun(tmp_path):
    source = """
        import torch.distributed as dist

        @torch.compile(backend="eager")
        def only_on_rank_one(x):
            torch._dynamo.graph_break()
            return x + 1

        dist.init_process_group("gloo")
        dist.all_reduce(step(torch.ones(2)))
        if dist.get_rank() == 1:
            only_on_rank_one(torch.ones(2))
        dist.barrier()
        dist.destroy_process_group()
        """
    write(tmp_path / "train.py", MODEL, source)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    ours = ["-m", "compile_safe_log", "run", "--json", "breaks.json", "--max-breaks=2", "train.py"]
    result = execute([*torchrun, *loopback, *ours], tmp_path, GLOO_SOCKET_IFNAME=LOOPBACK)

    assert result.returncode == 0, result.stderr
    assert "rank 0: 2 graphs, 1 graph break" in result.stderr
    assert "rank 1: 3 graphs, 2 graph breaks" in result.stderr
    assert {path.name: lines_in(path) for path in tmp_path.glob("*.json")} == {
        "breaks.rank0.json": [11],
        "breaks.rank1.json": [11, 19],
    }
    merged = rows(command(tmp_path, "report", "breaks.json").stdout)
    assert "train.py:11 step 1 other all if x.sum() > 0:" in merged
    assert "train.py:19 only_on_rank_one 1 other rank 1 torch._dynamo.graph_break()" in merged
    assert "Processes differ" in merged


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.slow
def test_workers_are_active_and_counted(method, tmp_path):
    source = f"""
        def work(index):
            step(torch.ones(2))

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method={method!r})
        """
    write(tmp_path / "train.py", MODEL, source)
    (tmp_path / "tmp").mkdir()
    words = ["run", "--json", "breaks.json", "--max-breaks=0", "train.py"]
    result = command(tmp_path, *words, TMPDIR=str(tmp_path / "tmp"))

    assert result.returncode == 3, result.stderr
    assert result.stderr.count("stepping") == 2
    assert "ranks 0-1: 2 graphs, 1 graph break (0 from logging)" in result.stderr
    assert result.stderr.count("Over budget") == 1
    assert sorted(map(lines_in, tmp_path.glob("*.json"))) == [[], [11], [11]]
    merged = command(tmp_path, "report", "breaks.json").stdout
    assert merged.startswith("ranks 0-1: 2 graphs, 1 graph break")
    assert not list((tmp_path / "tmp").glob("compile-safe-log-*"))


def test_a_bad_logging_flag_is_refused(tmp_path):
    write(tmp_path / "train.py", "")
    assert_refused(command(tmp_path, "run", "--log-level", "loud", "train.py"), "--log-level")
