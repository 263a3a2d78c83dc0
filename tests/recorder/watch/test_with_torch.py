"""What needs PyTorch itself. One process imports it, and forks for each case."""

import json

import pytest
from ranks.rank_jobs import command, free_port, python, script, started, wait_until

JOB = """
    import itertools, threading, torch, torch._dynamo, torch.distributed as dist

    def stay():
        Path(f"ready.{os.getpid()}").touch()
        time.sleep(600)

    @torch.library.custom_op("job::slow", mutates_args=())
    def slow(x: torch.Tensor) -> torch.Tensor:
        stay()

    slow.register_fake(torch.empty_like)

    def step(x):
        log.info("still to come")
        return slow(x + 1)

    class SlowToSave:
        def __reduce__(self):
            stay()

    def wait_with_a_heartbeat(rank):
        address = f"tcp://127.0.0.1:{sys.argv[1]}"
        dist.init_process_group("gloo", address, rank=rank, world_size=2)
        def beat():
            while True:
                log.info("alive")
                time.sleep(0.1)
        threading.Thread(target=beat, daemon=True).start()
        if rank == 0:
            stay()
        work = dist.all_reduce(torch.ones(1), async_op=True)
        Path("ready.waiting").touch()
        work.wait()

    def double(x):
        return x * 2

    def recompile_on_rank_1(rank):
        from compile_safe_log._recorder.watch import pace
        pace.SAMPLE_SECONDS, pace.LEAST_SECONDS = 0.01, 1
        dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=2)
        torch._dynamo.config.cache_size_limit = 10**6
        torch._dynamo.config.accumulated_cache_size_limit = 10**6
        compiled = torch.compile(double, backend=lambda g, _: time.sleep(0.1) or g, dynamic=False)
        Path(f"ready.slow{rank}").touch()
        for step in itertools.takewhile(lambda _: not Path("enough").exists(), itertools.count()):
            with compile_safe_log.get_flight_recorder().span("step"):
                compiled(torch.ones(2 + step * rank))
            dist.all_reduce(torch.ones(1))
        stay()

    children = []
    for folder, rank, size, work in [
        ("graph", 0, 1, lambda: torch.compile(step, backend="aot_eager")(torch.ones(1))),
        ("compiling", 0, 1, lambda: torch.compile(step, backend=lambda *_: stay())(torch.ones(1))),
        ("saving", 0, 1, lambda: torch.save(SlowToSave(), "model.pt")),
        ("recompiling", 0, 2, lambda: recompile_on_rank_1(0)),
        ("recompiling", 1, 2, lambda: recompile_on_rank_1(1)),
        ("heartbeat", 0, 2, lambda: wait_with_a_heartbeat(0)),
        ("heartbeat", 1, 2, lambda: wait_with_a_heartbeat(1)),
    ]:
        children.append(os.fork())
        if not children[-1]:
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
            options = {"run_id": "a", "flight_recorder": 20, "console_ranks": "none"}
            compile_safe_log.setup_logging(folder, **options)
            work()
    signal.signal(signal.SIGTERM, lambda *_: [os.kill(child, 9) for child in children])
    for child in children:
        os.wait()
"""


@pytest.mark.slow
def test_graphs_compilers_checkpoints_heartbeats_and_a_slow_rank(tmp_path, capsys):
    def report_once(folder, condition, *options):
        def look():
            words = ("diagnose", tmp_path / folder, "--json", *options)
            report = json.loads(command(capsys, *words)[1])
            return report if report["places"] and condition(report) else None

        return wait_until(look)

    def report_of_slow_job(folder):
        report = json.loads(command(capsys, "diagnose", tmp_path / folder, "--json")[1])
        return report if "recompiled" in report["summary"] else None

    def is_in_stay(report):
        return "in stay (job.py:" in report["places"][0]["message"]

    with started(tmp_path, script(tmp_path, JOB), free_port()):
        wait_until(lambda: len(list(tmp_path.glob("ready.*"))) >= 7)
        graph = report_once("graph", is_in_stay)["places"][0]["message"]
        assert graph.endswith("compiled graph of step (job.py), whose records are still to come")
        compiling = report_once("compiling", is_in_stay)
        assert compiling["summary"] == "no fault found: rank 0 is compiling"
        saving = report_once("saving", is_in_stay)
        assert saving["summary"] == "no fault found: rank 0 is saving or loading a checkpoint"
        slow = wait_until(lambda: report_of_slow_job("recompiling"))
        (tmp_path / "enough").touch()
        hung = report_once("heartbeat", lambda report: report["findings"], "--stalled-after=1")
    assert hung["summary"].startswith(("rank 0 is behind", "rank 0 is not communicating"))
    assert 'in span "step", compiling. It last recompiled double (job.py:' in slow["summary"]
    assert slow["findings"][0]["ranks"] == [1]
    assert [each["collectives"] for each in hung["ranks"]] == [{"0@0": 0}, {"0@0": 1}]
    assert hung["places"][1]["message"].startswith("rank 1 waits in wait() (job.py:")


def test_a_data_loader_worker_that_logs_still_ends_quietly_on_its_parents_sigterm(tmp_path):
    body = """
        import torch
        compile_safe_log.setup_logging("logs", flight_recorder=5)
        def collate(items):
            log.info("in the worker")
            return items
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        batches = iter(torch.utils.data.DataLoader([1, 2], collate_fn=collate, **options))
        next(batches)
        [worker] = batches._workers
        worker.terminate()
        worker.join()
        assert worker.exitcode == 0
    """
    assert "killed by signal" not in python(tmp_path, script(tmp_path, body)).stderr
