"""Real launches. No record may be lost, doubled or in the wrong run."""

import json
import re

import pytest
from ranks.rank_jobs import (
    command,
    finish,
    folders_in,
    free_port,
    logged,
    python,
    script,
    started,
    torchrun,
)

# Rank 0 starts only when every other rank has a live file: the order that fools "it is old".
RANK_0_LAST = """
    tag = sys.argv[1]
    if RANK == 0:
        wait_for(f"{tag}.*", int(os.environ["WORLD_SIZE"]) - 1)
    compile_safe_log.setup_logging("logs", format="json")
    log.info("%s before", tag)
    Path(f"{tag}.{RANK}").touch()
    wait_for(f"{tag}.0")
    log.info("%s after", tag)
"""


def both_lines(tag, world_size):
    return {rank: [f"{tag} before", f"{tag} after"] for rank in range(world_size)}


@pytest.mark.slow
def test_rank_0_last_and_relaunches_on_the_same_port_with_other_world_sizes(tmp_path):
    name, logs, port = script(tmp_path, RANK_0_LAST), tmp_path / "logs", free_port()
    result = python(tmp_path, *torchrun(8, name, "a", port=port))
    assert folders_in(logs) == []
    assert logged(logs) == both_lines("a", 8)
    assert result.stderr.count("a before") == 1

    (logs / "rank0.log.txt").write_text("mine")
    python(tmp_path, *torchrun(2, name, "b", port=port))
    python(tmp_path, *torchrun(5, name, "c", port=port))
    assert folders_in(logs) == ["run_0", "run_1"]
    assert logged(logs / "run_0") == both_lines("a", 8)
    assert logged(logs / "run_1") == both_lines("b", 2)
    assert logged(logs) == both_lines("c", 5)
    assert (logs / "rank0.log.txt").read_text() == "mine"


def test_a_rank_is_killed_and_the_job_restarts(tmp_path):
    body = """
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        compile_safe_log.setup_logging("logs", format="json", flight_recorder=True)
        for step in range(100):
            log.info("%s %02d", attempt, step)
        Path(f"done.{attempt}.{RANK}").touch()
        if attempt == "0":
            wait_for("done.0.*", 3)
            if RANK == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            wait_for("never")
    """
    python(tmp_path, *torchrun(3, "--max-restarts=1", script(tmp_path, body)))
    wanted = [f"{attempt} {step:02d}" for attempt in "01" for step in range(100)]
    found = {rank: sorted(messages) for rank, messages in logged(tmp_path / "logs").items()}
    assert found == dict.fromkeys(range(3), wanted)
    assert folders_in(tmp_path / "logs") == []
    out = python(tmp_path, "-m", "compile_safe_log", "diagnose", "logs").stdout
    assert out.startswith("No fault found") and "earlier processes of ranks 0-2" in out


@pytest.mark.slow
def test_two_agents_as_two_nodes(tmp_path):
    name, logs, port = script(tmp_path, RANK_0_LAST), tmp_path / "logs", free_port()

    def agent(node, tag):
        words = torchrun(1 + node, "--nnodes=2", f"--node-rank={node}", name, tag, port=port)
        return started(tmp_path, *words, COMPILE_SAFE_LOG_CONSOLE_RANKS="local:0")

    for tag in "ab":
        with agent(0, tag) as first, agent(1, tag) as second:
            consoles = [finish(first).stderr, finish(second).stderr]
        assert [console.count(f"{tag} before") for console in consoles] == [1, 1]
    assert folders_in(logs) == ["run_0"]
    assert logged(logs / "run_0") == both_lines("a", 3)
    assert logged(logs) == both_lines("b", 3)


SPAWN = """
    import torch.distributed as dist, torch.multiprocessing as mp

    def work(index, tag):
        compile_safe_log.setup_logging("logs", format="json", flight_recorder=True)
        rank = 1 - index  # so that the index cannot pass for the rank
        log.info("%s before %d", tag, rank)
        dist.init_process_group("gloo", store=dist.FileStore(tag, 2), rank=rank, world_size=2)
        log.info("%s during", tag)
        dist.barrier()
        dist.destroy_process_group()
        log.info("%s after", tag)

    if __name__ == "__main__":
        tag, method = sys.argv[1:]
        if method == "fork":
            compile_safe_log.setup_logging("logs", format="json", flight_recorder=True)
        mp.start_processes(work, (tag,), nprocs=2, start_method=method)
"""


@pytest.mark.slow
def test_mp_spawn_with_and_without_set_up_in_the_parent(tmp_path):
    name, logs = script(tmp_path, SPAWN), tmp_path / "logs"
    for tag, method in (("a", "spawn"), ("b", "fork")):
        assert python(tmp_path, name, tag, method).stderr.count(f"{tag} after") == 1
    assert folders_in(logs) == ["run_0"]
    for tag, place in (("a", logs / "run_0"), ("b", logs)):
        assert logged(place) == {
            rank: [f"{tag} before {rank}", f"{tag} during", f"{tag} after"] for rank in (0, 1)
        }
        out = python(tmp_path, "-m", "compile_safe_log", "diagnose", place).stdout
        assert out.startswith("No fault found (ranks 0-1: exited)")


def test_processes_started_by_hand_agree_through_their_process_group(tmp_path):
    body = """
        import torch.distributed as dist
        rank = int(sys.argv[1])
        dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
        compile_safe_log.setup_logging("logs", format="json")
        log.info("hello")
        dist.barrier()
        dist.destroy_process_group()
    """
    name = script(tmp_path, body)
    with started(tmp_path, name, 0) as first, started(tmp_path, name, 1) as second:
        assert "compile-safe-log" not in finish(first).stderr + finish(second).stderr
    assert sorted(path.name[:10] for path in tmp_path.glob("logs/*.log")) == [
        "rank0.run0",
        "rank1.run0",
    ]


COMPILED = """
    import json, torch
    compile_safe_log.setup_logging(
        "logs", format="json", console_ranks="1", file_ranks="0-1", flight_recorder=True
    )
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    @torch.compile(backend=backend, fullgraph=True)
    def step(x, number):
        y = x * 2
        log.info(f"step {number} total {y.sum().item():.0f}")
        log.error("too large: %d", y.max())
        return y + 1

    for number in range(3):
        step(torch.full((2,), float(RANK)), number)
    Path(f"graphs.{RANK}").write_text(json.dumps(graphs))
"""


def test_deferred_records_pass_the_filters_and_every_rank_compiles_the_same_graph(tmp_path, capsys):
    console = python(tmp_path, *torchrun(3, script(tmp_path, COMPILED))).stderr

    def lines(rank):
        pairs = [(f"step {step} total {4 * rank}", f"too large: {2 * rank}") for step in range(3)]
        return [line for pair in pairs for line in pair]

    assert logged(tmp_path / "logs") == {0: lines(0), 1: lines(1)}
    shown = [re.findall(rf"\[rank {rank}\] job job.py:\d+: (.*)", console) for rank in range(3)]
    assert shown == [lines(0)[1::2], lines(1), lines(2)[1::2]]
    report = json.loads(command(capsys, "diagnose", tmp_path / "logs", "--json", "--last=6")[1])
    compilation, *records = (entry["text"] for entry in report["ranks"][2]["entries"])
    assert (compilation.startswith("compiled step"), records) == (True, lines(2))
    graphs = [json.loads((tmp_path / f"graphs.{rank}").read_text()) for rank in range(3)]
    assert len(graphs[0]) == 1 and graphs[0] == graphs[1] == graphs[2]
