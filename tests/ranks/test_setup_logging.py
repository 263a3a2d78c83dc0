import json
import logging
import logging.config
import os
import sys

import pytest
from ranks.rank_jobs import become, logged, python, script

import compile_safe_log
from compile_safe_log import setup_logging, teardown_logging

log = logging.getLogger("job")


@pytest.fixture
def library():
    """A logger set up as transformers and DeepSpeed do it, once the test calls for it."""
    logger = logging.getLogger("job")

    def configure():
        logger.addHandler(logging.StreamHandler(sys.stdout))
        logger.propagate = False
        return logger

    yield configure
    logger.handlers.clear()
    logger.propagate = True


def test_importing_adds_no_handler_and_setting_up_needs_no_torch(tmp_path):
    body = """
        import compile_safe_log.handlers
        assert not logging.root.handlers and sys.excepthook is sys.__excepthook__
        compile_safe_log.setup_logging("logs", format="json", flight_recorder=10)
        log.info("hello")
        assert "torch" not in sys.modules
    """
    result = python(tmp_path, script(tmp_path, body))
    assert result.stderr.endswith(" INFO [rank 0] job job.py:18: hello\n")
    assert logged(tmp_path / "logs") == {0: ["hello"]}


@pytest.mark.parametrize(
    ("rank", "options", "shown"),
    [
        (0, {}, ["note", "failure"]),
        (1, {}, ["failure"]),
        (1, {"errors_from_all_ranks": False}, []),
        (1, {"console_ranks": "-1"}, ["note", "failure"]),
        (0, {"level": "error"}, ["failure"]),
    ],
)
def test_which_records_reach_the_console(capsys, rank, options, shown):
    become(rank, 2)
    setup_logging(**options)
    log.debug("detail")
    log.info("note")
    log.error("failure")
    assert [line.split()[-1] for line in capsys.readouterr().err.splitlines()] == shown


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({}, ["marked", "failure"]),
        ({"all_ranks_level": "warn"}, ["marked", "warning", "failure"]),
        ({"all_ranks_level": "CRITICAL"}, ["marked", "failure"]),
        ({"all_ranks_level": "CRITICAL", "errors_from_all_ranks": False}, ["marked"]),
        ({"all_ranks_loggers": "x, data.*"}, ["child", "marked", "failure"]),
        ({"all_ranks_loggers": [logging.getLogger("data.io")]}, ["child", "marked", "failure"]),
    ],
)
def test_what_every_rank_may_say(capsys, options, shown):
    become(1, 2)
    setup_logging(**options)
    logging.getLogger("data.io").info("child")
    logging.getLogger("database").info("namesake")
    log.info("marked", extra={"all_ranks": True})
    log.warning("warning", extra={"all_ranks": False})
    log.error("failure")
    assert [line.split()[-1] for line in capsys.readouterr().err.splitlines()] == shown


def test_a_rank_that_is_not_listed_writes_no_file(tmp_path):
    become(1, 2)
    setup_logging(tmp_path, file_ranks=[0], run_id="a")
    log.error("failure")
    assert not list(tmp_path.glob("*.log"))


def test_a_list_that_names_nobody_is_pointed_out(capsys):
    become(0, 8)
    setup_logging(console_ranks="8")
    assert "console_ranks='8' names no rank of this job, whose last is 7" in capsys.readouterr().err


def test_calling_twice_doubles_nothing(tmp_path, capsys):
    setup_logging(tmp_path, format="json", flight_recorder=5)
    recorder = compile_safe_log.get_flight_recorder()
    log.info("one")
    setup_logging(tmp_path, format="json", flight_recorder=5, level="DEBUG")
    log.debug("two")
    assert len(capsys.readouterr().err.splitlines()) == 2
    assert logged(tmp_path) == {0: ["one", "two"]}
    assert len(list(tmp_path.glob("rank*"))) == 2
    assert compile_safe_log.get_flight_recorder() is recorder


def test_teardown_undoes_everything(tmp_path, library):
    def state():
        return (
            *(list(logging.root.handlers), logging.root.level, logging.Logger.callHandlers),
            *(logging.Logger.filter, logging.Handler.handle),
            *(list(logger.handlers[0].filters), sys.excepthook, dict(os.environ)),
        )

    logger = library()
    before = state()
    setup_logging(tmp_path, format="json", flight_recorder=5)
    setup_logging(tmp_path, format="json", level="DEBUG")
    logger.warning("during")
    teardown_logging()
    teardown_logging()
    logger.warning("after")
    assert state() == before
    assert logged(tmp_path) == {0: ["during"]}
    assert compile_safe_log.get_flight_recorder() is None


def test_a_refused_call_leaves_logging_as_it_was(tmp_path):
    setup_logging(tmp_path, format="json")
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="runs backwards"):
        setup_logging(console_ranks="3-1")
    with pytest.raises(OSError, match=r"Cannot write logs in .*file.*a file stands where"):
        setup_logging(tmp_path / "file")
    with pytest.raises(ValueError, match="no folder for its file"):
        setup_logging(flight_recorder=5)
    log.info("still")
    assert logged(tmp_path) == {0: ["still"]}


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("imported", ["before", "after"])
def test_a_library_that_does_not_propagate(tmp_path, capsys, library, rank, imported):
    become(rank, 2)
    logger = library() if imported == "before" else None
    setup_logging(tmp_path, format="json", run_id="a")
    logger = logger or library()
    logger.info("one")
    logger.propagate = True
    logger.info("two")
    assert capsys.readouterr() == ("" if rank else "one\ntwo\n", "")
    assert logged(tmp_path) == {rank: ["one", "two"]}


def test_the_real_transformers_logger(tmp_path):
    body = """
        compile_safe_log.setup_logging("logs", run_id="a")
        from transformers.utils import logging as hf
        hf.get_logger("transformers.x").warning("careful")
        hf.get_logger("transformers.x").error("broken")
    """
    result = python(tmp_path, script(tmp_path, body), RANK="1", WORLD_SIZE="2", CI="")
    [text] = [path.read_text() for path in tmp_path.glob("logs/rank1.*")]
    assert (result.stderr.count("careful"), result.stderr.count("broken")) == (0, 1)
    assert (text.count("careful"), text.count("broken")) == (1, 1)


def test_pytorchs_muted_telemetry_stays_out_of_the_files(tmp_path):
    from torch.distributed import c10d_logger

    setup_logging(tmp_path)
    c10d_logger._c10d_logger.error("telemetry")
    logging.getLogger("torch.distributed").error("for people")
    text = next(tmp_path.glob("*.log")).read_text()
    assert "for people" in text and "telemetry" not in text


def test_a_record_that_is_handed_to_a_second_logger_is_written_once(tmp_path, capsys, library):
    class Bridge(logging.Handler):
        def emit(self, record):
            logging.root.handle(record)

    setup_logging(tmp_path, format="json")
    library().handlers = [Bridge()]
    log.info("once")
    assert logged(tmp_path) == {0: ["once"]}
    assert capsys.readouterr().err.count("once") == 1


@pytest.mark.parametrize("rank", ["0", "1"])
def test_logging_carries_on_after_dict_config(tmp_path, rank):
    body = """
        import logging.config
        logging.basicConfig(format="basic %(message)s")
        compile_safe_log.setup_logging("logs", format="json", run_id="a")
        log.info("one")
        logging.config.dictConfig({
            "version": 1,
            "disable_existing_loggers": False,
            "handlers": {"out": {"class": "logging.StreamHandler", "stream": "ext://sys.stdout"}},
            "root": {"level": "INFO", "handlers": ["out"]},
        })
        log.info("two")
    """
    result = python(tmp_path, script(tmp_path, body), RANK=rank, WORLD_SIZE="2")
    assert (result.stderr, result.stdout) == (("basic one\n", "two\n") if rank == "0" else ("", ""))
    assert logged(tmp_path / "logs") == {int(rank): ["one", "two"]}
    assert len(list(tmp_path.glob("logs/*.log"))) == 1


def test_every_handler_sees_the_rank_and_extra_may_still_name_it(caplog, capsys):
    become(5, 8, local_rank=1)
    setup_logging(console_ranks="5", format="json")
    log.info("plain")
    log.info("adapter", extra={"rank": 16})
    plain, adapter = caplog.records
    assert (plain.rank, plain.local_rank, plain.world_size, adapter.rank) == (5, 1, 8, 16)
    last = json.loads(capsys.readouterr().err.splitlines()[-1])
    assert (last["rank"], last["extra"]) == (5, {"rank": 16})


def test_a_pattern_shapes_the_console_and_the_files_stay_readable(tmp_path, capsys):
    setup_logging(tmp_path, format="%(rank)s/%(world_size)s %(message)s")
    log.info("hello")
    assert capsys.readouterr().err == "0/1 hello\n"
    assert " INFO [rank 0] job " in next(tmp_path.glob("*.log")).read_text()


def test_run_gives_an_unchanged_script_all_this(tmp_path):
    (tmp_path / "job.py").write_text(
        "import logging\n"
        "logging.basicConfig(filename='own.txt', level='ERROR', format='%(message)s')\n"
        "logging.getLogger('job').debug('hello')\n"
    )
    flags = ["--log-dir=logs", "--log-level=debug", "--log-format=json", "--flight-recorder=9"]
    python(tmp_path, "-m", "compile_safe_log", "run", *flags, "job.py")
    assert logged(tmp_path / "logs") == {0: ["hello"]}
    assert "hello" in (tmp_path / "own.txt").read_text()
    assert len(list(tmp_path.glob("logs/*.ring"))) == 1
    refused = python(
        tmp_path, "-m", "compile_safe_log", "run", "--file-ranks=x", "job.py", status=2
    )
    assert "--file-ranks='x'" in refused.stderr
