import copy
import errno
import gc
import logging
import os
import signal
import threading
import weakref
import zlib

import pytest
from ranks.rank_jobs import become, python, script
from recorder.ring_files import ring_in, rings_in

import compile_safe_log
from compile_safe_log import FlightRecorder, TraceId
from compile_safe_log._recorder import recorder as recorder_module
from compile_safe_log._recorder.ring import layout, reader


def logger_for(recorder):
    logger = logging.Logger("job")
    logger.addHandler(recorder)
    return logger


def test_an_entry_is_named_by_its_id_and_its_epoch(tmp_path):
    recorder = FlightRecorder(tmp_path)
    stale = recorder.record("all_reduce", step=12)
    recorder.reset()
    fresh = [recorder.record("all_reduce") for _ in range(3)]
    assert (stale, fresh[0]) == (TraceId(id=0, reset_epoch=0), TraceId(id=0, reset_epoch=1))
    assert not recorder.retire(stale)
    assert not recorder.retire(0, 0)
    assert [recorder.retire(fresh[0]), recorder.retire(1, 1), recorder.retire(2)] == [True] * 3
    assert [recorder.retire(fresh[0]), recorder.retire(3), recorder.retire(-1)] == [False] * 3
    assert ring_in(tmp_path).entries[0].text == "step=12"


@pytest.mark.parametrize("arguments", [(None,), ("0",), ((0, 0), 0), ((0, 0, 0),)])
def test_retire_refuses_what_names_no_entry(tmp_path, arguments):
    with pytest.raises(TypeError, match="Give the TraceId"):
        FlightRecorder(tmp_path).retire(*arguments)


@pytest.mark.parametrize("capacity", [0, -1, 2.5, "many", 10**9])
def test_a_bad_capacity_is_refused_before_anything_is_written(tmp_path, capacity):
    with pytest.raises(ValueError, match=f"capacity={capacity!r}"):
        FlightRecorder(tmp_path, capacity)
    assert not list(tmp_path.iterdir())


def test_a_span_is_retired_when_its_body_raises(tmp_path):
    recorder = FlightRecorder(tmp_path)
    with pytest.raises(KeyError), recorder.span("forward", name="x") as trace:
        assert ring_in(tmp_path).entries[0].is_open
        raise KeyError
    assert not recorder.retire(trace)
    assert not ring_in(tmp_path).entries[0].is_open


def test_an_enclosing_span_outlasts_the_ring_and_entries_that_are_never_retired(tmp_path):
    recorder = FlightRecorder(tmp_path, capacity=4)
    with recorder.span("epoch"):
        events = [recorder.record(f"event {number}") for number in range(200)]
        ring = ring_in(tmp_path)
    names = [entry.name for entry in ring.entries if entry.is_open]
    assert names == ["epoch", "event 196", "event 197", "event 198", "event 199"]
    assert ring.forgotten == 196
    assert os.path.getsize(ring.file.path) == layout.file_size(4)
    assert [recorder.retire(events[index]) for index in (0, 195, 196)] == [False, False, True]


def test_an_open_entry_outlasts_any_number_of_log_records_and_finished_spans(tmp_path):
    recorder = FlightRecorder(tmp_path, capacity=4)
    trace = recorder.record("all_reduce")
    for _ in range(100):
        recorder.retire(recorder.record("poll"))
        logger_for(recorder).info("still waiting")
    assert [entry.name for entry in ring_in(tmp_path).entries if entry.is_open] == ["all_reduce"]
    assert recorder.retire(trace)


def test_spans_of_interleaved_tasks_each_retire_their_own_entry(tmp_path):
    recorder = FlightRecorder(tmp_path)
    first, second = recorder.span("request"), recorder.span("request")
    first.__enter__(), second.__enter__(), first.__exit__()
    assert [entry.is_open for entry in ring_in(tmp_path).entries] == [False, True]


def test_long_text_is_cut_at_the_limit_and_marked(tmp_path):
    recorder = FlightRecorder(tmp_path)
    room = 448 - len("s\0k=''")
    recorder.record("s", k="x" * room)
    recorder.record("s", k="x" * (room + 1))
    recorder.record("n" * 999)
    logger_for(recorder).info("é" * 999)
    exact, over, named, accents = ring_in(tmp_path).entries
    assert (exact.text, exact.cut, over.cut) == (f"k='{'x' * room}'", False, True)
    assert named.name == "n" * 157 + "..."
    assert accents.cut and set(accents.text) == {"é"}


def test_tensors_are_described_and_not_kept(tmp_path):
    import torch

    recorder = FlightRecorder(tmp_path)
    tensor = torch.ones(2, 3)
    alive = weakref.ref(tensor)
    logger_for(recorder).info("%s", tensor)
    with recorder.span("s", x=[tensor], loss=torch.tensor(0.5), far=torch.ones((), device="meta")):
        del tensor
        gc.collect()
        assert alive() is None
    assert ring_in(tmp_path).entries[1].text == (
        "x=[Tensor([2, 3], float32, cpu)] loss=0.5 far=Tensor([], float32, meta)"
    )


def test_what_cannot_be_formatted_is_still_recorded(tmp_path):
    class Awkward:
        def __repr__(self):
            raise RuntimeError

    recorder = FlightRecorder(tmp_path)
    recorder.record("s", value=Awkward(), huge=10**5000)
    logger_for(recorder).info("%d", "x", exc_info=KeyError("lr"))
    span, record = ring_in(tmp_path).entries
    assert "Awkward" in span.text and "huge=" in span.text
    assert record.text == "'%d' % ('x',)\nKeyError('lr')"


def test_set_up_keeps_the_last_records_whatever_the_filters_hide(tmp_path, capsys):
    become(1, 2)
    compile_safe_log.setup_logging(tmp_path, file_ranks="0", flight_recorder=3, run_id="a")
    logging.root.addHandler(compile_safe_log.get_flight_recorder())  # needless, but no harm
    try:
        for step in range(9):
            logging.getLogger("job").info("%d", step)
    finally:
        logging.root.removeHandler(compile_safe_log.get_flight_recorder())
    assert [entry.text for entry in ring_in(tmp_path).entries] == ["6", "7", "8"]
    assert capsys.readouterr().err == ""


def test_rings_are_archived_with_their_launch_and_go_on_working(tmp_path):
    old = FlightRecorder(tmp_path, run_id="old")
    trace = old.record("one")
    old.close()
    new = FlightRecorder(tmp_path, run_id="new")
    assert ring_in(tmp_path / "run_0").status["state"] == "closed"
    assert old.retire(trace)
    old.record("two")
    new.record("three")
    assert [entry.name for entry in ring_in(tmp_path / "run_0").entries] == ["one", "two"]
    assert ring_in(tmp_path / "run_0").status["state"] == "running"


def test_a_copy_shares_the_recorder_and_dropping_it_closes_the_ring(tmp_path):
    recorder = FlightRecorder(tmp_path)
    assert copy.deepcopy([recorder])[0] is recorder
    del recorder
    assert ring_in(tmp_path).status["state"] == "closed"


def test_a_ring_that_is_deleted_warns_once_and_the_job_goes_on(tmp_path, capsys):
    recorder = FlightRecorder(tmp_path)
    recorder.close()
    next(tmp_path.glob("*.ring")).unlink()
    for _ in range(2):
        assert not recorder.retire(recorder.record("lost"))
    assert capsys.readouterr().err.count("has stopped") == 1


@pytest.mark.parametrize("has_fallocate", [True, False])
def test_the_space_is_reserved_up_front(tmp_path, monkeypatch, has_fallocate):
    def unsupported(*arguments):
        raise OSError(errno.EOPNOTSUPP, "not supported")

    if not has_fallocate:
        monkeypatch.setattr(os, "posix_fallocate", unsupported, raising=False)
    recorder = FlightRecorder(tmp_path)
    stat = os.stat(ring_in(tmp_path).file.path)
    assert stat.st_blocks * 512 >= stat.st_size == layout.file_size(2000)
    assert recorder.retire(recorder.record("works"))


def test_no_room_is_an_error_at_set_up(tmp_path):
    body = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            compile_safe_log.setup_logging("logs", flight_recorder=2000)
        except OSError as error:
            print(error, logging.root.handlers)
    """
    out = python(tmp_path, script(tmp_path, body)).stdout
    assert "File too large. Choose a folder that has free space" in out and out.endswith("[]\n")
    assert not list(tmp_path.glob("logs/rank*"))


def test_names_made_afresh_each_step_do_not_grow_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder_module, "_MAX_SITES", 3)
    recorder = FlightRecorder(tmp_path)
    for name in "abcdda":
        recorder.retire(recorder.record(name))
    assert [entry.occurrence for entry in ring_in(tmp_path).entries] == [1, 1, 1, 0, 0, 2]


def test_threads_get_ids_of_their_own_and_tear_nothing(tmp_path):
    recorder = FlightRecorder(tmp_path, capacity=7)
    results = []

    def work():
        for _ in range(2000):
            trace = recorder.record("work")
            logger_for(recorder).info("inside")
            results.append((trace.id, recorder.retire(trace)))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(results) == [(number, True) for number in range(8000)]
    ring = ring_in(tmp_path)
    assert not ring.damage and not any(entry.is_open for entry in ring.entries)


def test_a_forked_child_has_a_ring_of_its_own(tmp_path):
    body = """
        import multiprocessing
        recorder = compile_safe_log.FlightRecorder("logs")
        trace = recorder.record("parent")
        def work():
            recorder.record("child")
            assert not recorder.retire(trace)
        def terminated():
            os.kill(os.getpid(), signal.SIGTERM)
        for target, status in ((work, 0), (terminated, -signal.SIGTERM)):
            child = multiprocessing.get_context("fork").Process(target=target)
            child.start()
            child.join()
            assert child.exitcode == status
        os.kill(os.getpid(), signal.SIGKILL)
    """
    python(tmp_path, script(tmp_path, body), status=-signal.SIGKILL)
    found = {
        (entry.name, entry.is_open, ring.status["state"], ring.sigterm_stack)
        for ring in rings_in(tmp_path / "logs")
        for entry in ring.entries
    }
    assert found == {("parent", True, "running", ""), ("child", True, "exited", "")}


@pytest.mark.parametrize("order", ["handle(); set_up()", "set_up(); handle()"])
def test_the_programs_own_sigterm_handler_is_left_alone(tmp_path, order):
    body = f"""
        def handle():
            signal.signal(signal.SIGTERM, lambda *_: print("handled"))
        def set_up():
            compile_safe_log.setup_logging("logs", flight_recorder=5)
        {order}
        signal.raise_signal(signal.SIGTERM)
        compile_safe_log.teardown_logging()
        signal.raise_signal(signal.SIGTERM)
    """
    assert python(tmp_path, script(tmp_path, body)).stdout == "handled\n" * 2


@pytest.mark.parametrize("steps", [0, 200, 900])
def test_a_skim_finds_the_same_evidence_and_checks_fewer_entries(tmp_path, monkeypatch, steps):
    recorder, checked = FlightRecorder(tmp_path, 1000), []
    recorder.record("outlives the ring")
    for step in range(steps):
        if step == steps - 150:
            recorder.retire(recorder.record("rare"))
            recorder.record("left open")
            recorder.retire(recorder.record("left open"))
        recorder.retire(recorder.record("step"))
        recorder.handle(logging.makeLogRecord({"msg": step, "levelno": logging.INFO}))
    file = ring_in(tmp_path).file
    whole = reader.read_ring(file, 5)
    monkeypatch.setattr(reader, "crc32", lambda data: checked.append(data) or zlib.crc32(data))
    skim = reader.read_ring(file, 5, skims=True)
    recorder.close()
    for name in ("entries", "occurrences", "is_whole", "last_time", "damage"):
        assert getattr(skim, name) == getattr(whole, name)
    assert len(checked) < 200
    os.truncate(file.path, 5000)
    assert reader.read_ring(file, 5, skims=True).damage == ["is cut short"]
