import json
import logging
import os
import re
import threading

import pytest
from ranks.rank_jobs import become, folders_in, logged, python, script, started, wait_until

from compile_safe_log._ranks.writing import filters
from compile_safe_log.handlers import EveryNFilter, RankFileHandler, RankFormatter


def logger_with(*handlers):
    logger = logging.Logger("job")
    logger.handlers = list(handlers)
    return logger


def test_all_the_classes_work_from_dict_config(tmp_path):
    body = """
        import logging.config
        home = "compile_safe_log.handlers"
        logging.config.dictConfig({
            "version": 1,
            "disable_existing_loggers": False,
            "filters": {
                "last": {"()": f"{home}.RankFilter", "ranks": [-1]},
                "thin": {"()": f"{home}.EveryNFilter", "count": 2},
            },
            "formatters": {
                "json": {"class": f"{home}.RankFormatter", "format": "json"},
                "short": {"()": f"{home}.RankFormatter", "format": "%(rank)s %(message)s"},
            },
            "handlers": {
                "console": {"class": "logging.StreamHandler", "formatter": "short",
                            "filters": ["last", "thin"]},
                "file": {"class": f"{home}.RankFileHandler", "log_dir": "logs",
                         "formatter": "json", "filters": ["thin"]},
                "ring": {"class": f"{home}.FlightRecorder", "log_dir": "logs", "capacity": 8},
            },
            "root": {"level": "INFO", "handlers": ["console", "file", "ring"]},
        })
        for step in range(4):
            log.info("step %d", step)
    """
    result = python(tmp_path, script(tmp_path, body), RANK="1", WORLD_SIZE="2")
    assert result.stderr == "1 step 0\n1 step 2\n"
    assert logged(tmp_path / "logs") == {1: ["step 0", "step 2"]}
    assert b"step 3" in next(tmp_path.glob("logs/rank1.*.ring")).read_bytes()


def test_every_n_counts_each_call_site_by_itself(tmp_path):
    logger = logger_with(RankFileHandler(tmp_path, format="json"))
    logger.addFilter(EveryNFilter(3))
    for step in range(5):
        logger.info("a%d", step)
        logger.info(f"b{step}")
    assert logged(tmp_path) == {0: ["a0", "b0", "a3", "b3"]}


def test_every_n_seconds(tmp_path, monkeypatch):
    logger = logger_with(RankFileHandler(tmp_path, format="json"))
    logger.addFilter(EveryNFilter(seconds=10))
    for now in (0, 9, 10, 19, 45):
        monkeypatch.setattr(filters, "time", type("Clock", (), {"monotonic": lambda t=now: t}))
        logger.info("%d", now)
    assert logged(tmp_path) == {0: ["0", "10", "45"]}


@pytest.mark.parametrize("options", [{}, {"count": 2, "seconds": 1}, {"count": 0}, {"seconds": -1}])
def test_every_n_refuses_nonsense(options):
    with pytest.raises(ValueError, match=r"count|seconds"):
        EveryNFilter(**options)


def test_the_text_format(tmp_path):
    become(3, 8, local_rank=1)
    handler = RankFileHandler(tmp_path, run_id="a")
    record = logging.LogRecord("a.b", 25, "/x/train.py", 7, "é\n\x1b[2J\udc80", None, None)
    record.created = 1_800_000_000.25
    handler.handle(record)
    [path] = tmp_path.glob("*.log")
    assert re.fullmatch(r"rank3\.run0\.[0-9a-f]{12}\.log", path.name)
    header, *lines = path.read_text(encoding="utf-8").splitlines()
    assert header.startswith("# compile-safe-log text version=1 rank=3 local_rank=1 world_size=8 ")
    assert lines == [
        "2027-01-15T08:00:00.250000Z LEVEL(25) [rank 3] a.b train.py:7: é",
        r"  | \x1b[2J\udc80",
    ]


def test_the_json_format_is_strict_and_keeps_the_message_exactly(tmp_path):
    message = "é\n\x1b\x9b\u2028\udc80"
    logger = logger_with(RankFileHandler(tmp_path, format="json"))
    try:
        raise KeyError("lr")
    except KeyError:
        logger.exception(message, extra={"step": 3, "loss": float("nan"), "path": tmp_path})
    [line] = next(tmp_path.glob("*.log")).read_text(encoding="utf-8").splitlines()
    record = json.loads(line, parse_constant=pytest.fail)
    assert line.isprintable()
    assert (record["version"], record["level"], record["message"]) == (1, "ERROR", message)
    assert record["extra"] == {"step": 3, "loss": "nan", "path": str(tmp_path)}
    assert record["exception"].endswith("KeyError: 'lr'")


def test_another_formatter_cannot_be_used_to_forge_a_record(tmp_path):
    handler = RankFileHandler(tmp_path)
    handler.setFormatter(logging.Formatter("%(rank)s %(message)s"))
    logger_with(handler).info("one\n0 two")
    assert next(tmp_path.glob("*.log")).read_text() == "0 one\n  | 0 two\n"


def test_a_formatter_refuses_an_unknown_format():
    with pytest.raises(ValueError, match="'yaml' is not a format"):
        RankFormatter("yaml")


def test_the_file_is_renamed_when_the_rank_becomes_known(tmp_path, capsys):
    logger = logger_with(RankFileHandler(tmp_path, format="json", max_bytes=1))
    logger.info("early")
    logger.info("earlyish")
    os.environ.update(RANK="3", WORLD_SIZE="4")
    logger.info("late")
    assert logged(tmp_path) == {3: ["early", "earlyish", "late"]}
    assert capsys.readouterr().err.count("Set COMPILE_SAFE_LOG_RUN_ID") == 1


@pytest.mark.parametrize(("backup_count", "first_kept"), [(None, 0), (2, 14), (0, 18)])
def test_rotation(tmp_path, backup_count, first_kept):
    one = len(RankFormatter("json").format(logging.makeLogRecord({"pathname": __file__})))
    size = 2 * one + 150
    handler = RankFileHandler(tmp_path, format="json", max_bytes=size, backup_count=backup_count)
    for step in range(20):
        logger_with(handler).info("%02d", step)
    assert logged(tmp_path) == {0: [f"{step:02d}" for step in range(first_kept, 20)]}
    assert all(path.stat().st_size <= size for path in tmp_path.glob("*.log"))


def test_threads_lose_nothing_while_rotating(tmp_path):
    logger = logger_with(RankFileHandler(tmp_path, format="json", max_bytes="20kB"))
    wanted = [[f"{thread}.{step}" for step in range(200)] for thread in range(4)]
    threads = [threading.Thread(target=lambda m=m: [logger.info(x) for x in m]) for m in wanted]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(logged(tmp_path)[0]) == sorted(text for texts in wanted for text in texts)


def test_forked_workers_write_files_of_their_own(tmp_path):
    body = """
        import multiprocessing, random
        random.seed(0)
        compile_safe_log.setup_logging("logs", format="json", run_id="a")
        def work(name):
            for step in range(50):
                log.info("%s %d %s", name, step, "x" * 9000)
        context = multiprocessing.get_context("fork")
        workers = [context.Process(target=work, args=(name,)) for name in "ab"]
        workers.append(context.Process(target=int))
        for worker in workers:
            worker.start()
        work("parent")
        for worker in workers:
            worker.join()
    """
    python(tmp_path, script(tmp_path, body), RANK="2", WORLD_SIZE="4")
    wanted = [f"{name} {step} {'x' * 9000}" for name in ("a", "b", "parent") for step in range(50)]
    assert sorted(logged(tmp_path / "logs")[2]) == sorted(wanted)
    assert len(list(tmp_path.glob("logs/rank2.run0.*.log"))) == 3


def test_a_disk_that_fills_warns_once_and_the_job_goes_on(tmp_path):
    body = """
        import resource
        compile_safe_log.setup_logging("logs", console_ranks="none")
        _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        log.info("fits")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, hard))
        for step in range(5):
            log.info("x" * 1000)
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
        log.info("room again")
    """
    [warning] = python(tmp_path, script(tmp_path, body)).stderr.splitlines()
    assert re.search("cannot write to .*rank0.*: File too large. The job goes on", warning)
    _, fits, torn, notice, last = next(tmp_path.glob("logs/*.log")).read_text().splitlines()
    assert fits.endswith("fits") and torn.endswith("xxx") and last.endswith("room again")
    assert notice.endswith("5 record(s) before this one could not be written")


def test_an_uncaught_exception_is_in_the_file_and_once_on_the_console(tmp_path):
    body = "compile_safe_log.setup_logging('logs'); raise KeyError('l' + 'r')"
    result = python(tmp_path, script(tmp_path, body), status=1)
    assert result.stderr.count("KeyError: 'lr'") == 1
    text = next(tmp_path.glob("logs/*.log")).read_text()
    assert text.count("CRITICAL") == 1 and text.endswith("  | KeyError: 'lr'\n")


LONE = """
    compile_safe_log.setup_logging("logs", format="json")
    log.info(sys.argv[1])
    if sys.argv[1] == "slow":
        Path("started").touch()
        wait_for("never")
"""


def test_a_lone_process_archives_only_launches_that_are_over(tmp_path):
    name, logs = script(tmp_path, LONE), tmp_path / "logs"
    with started(tmp_path, name, "slow") as slow:
        wait_until((tmp_path / "started").exists)
        python(tmp_path, name, "quick")
        assert folders_in(logs) == []
        slow.kill()
        slow.communicate()
    python(tmp_path, name, "last")
    assert [logged(logs / "run_0"), logged(logs / "run_1")] == [{0: ["slow"]}, {0: ["quick"]}]
    assert logged(logs) == {0: ["last"]}


def test_without_an_id_nothing_moves_and_there_is_one_warning(tmp_path):
    name = script(tmp_path, LONE)
    python(tmp_path, name, "old")
    results = [python(tmp_path, name, "new", RANK=rank, WORLD_SIZE="2") for rank in "10"]
    assert sum(result.stderr.count("gives no id") for result in results) == 1
    assert folders_in(tmp_path / "logs") == []
    names = sorted(path.name[:10] for path in tmp_path.glob("logs/*.log"))
    assert names == ["rank0.run0", "rank0.run1", "rank1.run1"]


def test_a_launch_does_not_archive_the_program_that_started_it(tmp_path):
    RankFileHandler(tmp_path / "logs")
    python(tmp_path, script(tmp_path, LONE), "child", COMPILE_SAFE_LOG_RUN_ID="child")
    assert folders_in(tmp_path / "logs") == []


def test_programs_that_log_elsewhere_than_their_parent_are_launches_of_their_own(tmp_path):
    RankFileHandler(tmp_path / "sweep")
    for word in ("old", "new"):
        python(tmp_path, script(tmp_path, LONE), word)
    assert (logged(tmp_path / "logs/run_0"), logged(tmp_path / "logs")) == (
        {0: ["old"]},
        {0: ["new"]},
    )


def test_a_program_that_logs_beside_its_parent_joins_its_launch(tmp_path):
    RankFileHandler(tmp_path / "logs")
    RankFileHandler(tmp_path / "other")
    python(tmp_path, script(tmp_path, LONE), "child")
    assert [path.name[:10] for path in tmp_path.glob("logs/*.log")] == ["rank0.run0"] * 2


def test_an_archived_handler_goes_on_writing_to_its_own_run(tmp_path):
    old = RankFileHandler(tmp_path, format="json", run_id="old")
    logger_with(old).info("one")
    RankFileHandler(tmp_path, run_id="new")
    logger_with(old).info("two")
    old.close()
    logger_with(old).info("three")
    assert logged(tmp_path / "run_0") == {0: ["one", "two", "three"]}


def test_numbering_goes_on_when_the_hidden_folder_is_lost(tmp_path):
    for run_id in "abc":
        logger_with(RankFileHandler(tmp_path, format="json", run_id=run_id)).info(run_id)
        (tmp_path / ".launches").rename(tmp_path / f"lost-{run_id}")
    assert [logged(tmp_path / run)[0] for run in ("run_0", "run_1", "")] == [["a"], ["b"], ["c"]]


def test_a_blocked_archive_is_a_warning_and_loses_nothing(tmp_path, capsys):
    (tmp_path / "run_0").write_text("mine")
    for run_id in "ab":
        logger_with(RankFileHandler(tmp_path, format="json", run_id=run_id)).info(run_id)
    assert "some earlier logs stay in" in capsys.readouterr().err
    assert sorted(logged(tmp_path)[0]) == ["a", "b"]
    assert (tmp_path / "run_0").read_text() == "mine"
