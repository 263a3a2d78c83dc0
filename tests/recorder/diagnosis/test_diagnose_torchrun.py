"""Four real ranks on gloo."""

import json

import pytest
from ranks.rank_jobs import command, finish, python, script, started, torchrun, wait_until

TRAIN = """
    import torch, torch.distributed as dist
    compile_safe_log.setup_logging("logs", flight_recorder=True)
    recorder = compile_safe_log.get_flight_recorder()
    dist.init_process_group("gloo")
    fault, stop = sys.argv[1], torch.zeros(1)
    for step in range(6 if fault != "none" else 10**9):
        log.info("step %d", step)
        if RANK == 0:
            log.info("only rank 0 says this")
        if (fault, RANK, step) == ("kill", 2, 3):
            log.info("loading a huge batch")
            os.kill(os.getpid(), signal.SIGKILL)
        if (fault, RANK, step) == ("skip", 1, 3):
            log.warning("the loss is NaN, skipping")
            continue
        with recorder.span("all_reduce", step=step):
            stop[0] = Path("stop").exists()
            dist.all_reduce(stop)
        Path(f"stepped.{RANK}").touch()
        if stop:
            break
        time.sleep(0.02)
    if fault == "skip":
        Path("finished").touch()
        wait_for("never")
    dist.destroy_process_group()
"""


def report_of(capsys, folder, *options):
    return json.loads(command(capsys, "diagnose", folder / "logs", "--json", *options)[1])


def kinds(report):
    return [(finding["kind"], finding["ranks"]) for finding in report["findings"]]


def test_a_rank_that_is_killed(tmp_path, capsys):
    python(tmp_path, *torchrun(4, script(tmp_path, TRAIN), "kill"), status=1)
    report = report_of(capsys, tmp_path)
    assert kinds(report)[0] == ("killed", [2])
    assert {report["ranks"][rank]["state"] for rank in (0, 1, 3)} <= {"failed", "terminated"}
    status, out, _ = command(capsys, "diagnose", tmp_path / "logs")
    assert status == 1 and out.startswith("Rank 2 ended without a clean exit")
    assert out.split("\n\n")[2].endswith(": loading a huge batch")


@pytest.mark.slow
def test_a_rank_that_skips_a_collective(tmp_path, capsys):
    hang = [("behind", [1]), ("open_span", [0, 2, 3])]
    with started(tmp_path, *torchrun(4, script(tmp_path, TRAIN), "skip")):
        wait_until((tmp_path / "finished").exists)
        wait_until(lambda: kinds(report_of(capsys, tmp_path, "--stalled-after=1")) == hang)
        out = command(capsys, "diagnose", tmp_path / "logs", "--stalled-after=1")[1]
    behind, waiting = out.splitlines()[:2]
    assert behind == "Rank 1 is behind: it has started 5 collectives, against 6 on ranks 0,2-3."
    assert waiting.startswith('Ranks 0,2-3 have been in open span "all_reduce" #6 for ')
    assert "the loss is NaN, skipping" in out.split("\n\n")[2]

    # The same once the job has been cancelled. A rank may see its peer hang up before its SIGTERM.
    report = report_of(capsys, tmp_path)
    assert kinds(report)[0] == hang[0]
    assert any("wait_for" in frame for frame in report["ranks"][1]["sigterm_stack"])


def test_a_healthy_job_raises_no_alarm(tmp_path, capsys):
    with started(tmp_path, *torchrun(4, script(tmp_path, TRAIN), "none")) as job:
        wait_until(lambda: len(list(tmp_path.glob("stepped.*"))) == 4)
        for _ in range(3):
            assert kinds(report_of(capsys, tmp_path, "--stalled-after=60")) == []
        (tmp_path / "stop").touch()
        finish(job)
    status, out, _ = command(capsys, "diagnose", tmp_path / "logs")
    assert (status, out.splitlines()[0]) == (0, "No fault found (ranks 0-3: exited).")
