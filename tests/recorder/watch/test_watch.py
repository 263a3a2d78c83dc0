"""The thread that notes where a process is."""

import os
import signal
import threading
import weakref

import pytest
from ranks.rank_jobs import python, script, wait_until
from recorder.ring_files import ring_in

from compile_safe_log import FlightRecorder
from compile_safe_log._recorder.diagnosis.places import sight
from compile_safe_log._recorder.ring import beats
from compile_safe_log._recorder.watch import watch
from compile_safe_log._recorder.watch.stacks import Sampler


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(watch, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(watch, "QUIET_SECONDS", 0.1)


def stacks_in(folder):
    return {stack.thread: stack for stack in ring_in(folder).beat.stacks}


def in_thread(name, target):
    thread = threading.Thread(target=target, name=name)
    thread.start()
    return thread


def test_stacks_come_with_silence_stay_fresh_and_keep_no_locals(tmp_path):
    class Batch:
        pass

    recorder, go_on, batches = FlightRecorder(tmp_path), threading.Semaphore(0), weakref.WeakSet()

    def load():
        batches.add(batch := Batch())
        go_on.acquire()
        return batch is None

    def train():
        load()
        go_on.acquire()

    def functions():
        stack = stacks_in(tmp_path).get("trainer")
        return [frame.function for frame in stack.frames] if stack else []

    thread = in_thread("trainer", train)
    try:
        wait_until(lambda: "load" in functions())
        go_on.release()
        wait_until(lambda: functions()[-3:-2] == ["train"])
        wait_until(lambda: not batches)
    finally:
        go_on.release(2)
        thread.join()
    recorder.close()


def test_a_pause_that_ends_is_remembered_for_its_stack(tmp_path):
    recorder, seen, next_step = FlightRecorder(tmp_path), [], threading.Lock()

    def long_pause():
        beat = ring_in(tmp_path).beat
        is_new = not seen or beat.changes > seen[0].changes
        return beat if is_new and beat.stacks and beat.stacks[0].held[-1] >= 1 else None

    def let_two_pauses_end():
        for _ in range(2):
            seen.append(wait_until(long_pause))
            next_step.release()

    next_step.acquire()
    thread = in_thread("reader", let_two_pauses_end)
    for _ in range(2):
        next_step.acquire()
        recorder.record("step")
    thread.join()
    assert seen[0].usual == 0 and seen[1].usual > 0.3


def test_in_a_loop_the_place_is_the_function_that_stays():
    sampler = Sampler()

    def helper(now):
        return in_thread("sampler", lambda: seen.append(sampler.sample(now)[0])).join()

    def other_helper(now):
        return helper(now)

    seen = []
    for now in range(6):
        (helper, other_helper)[now % 2](now)
    sighting = sight(beats._stack(**seen[-1]))
    assert sighting.place.own.function == "test_in_a_loop_the_place_is_the_function_that_stays"
    assert sighting.seconds == 5


def test_too_many_stacks_are_cut_to_fit(tmp_path):
    recorder, done = FlightRecorder(tmp_path), threading.Event()

    def descend(depth):
        return descend(depth - 1) if depth else done.wait()

    threads = [in_thread(f"deep {n}", lambda: descend(300)) for n in range(20)]
    try:
        stacks = wait_until(lambda: stacks_in(tmp_path))
    finally:
        done.set()
    assert "MainThread" in stacks and len(stacks) < len(threads)
    recorder.close()


def test_a_sigterm_that_is_outlived_is_forgotten(tmp_path, monkeypatch):
    earlier = signal.signal(signal.SIGTERM, lambda *_: None)
    recorder = FlightRecorder(tmp_path)
    try:
        signal.raise_signal(signal.SIGTERM)
        assert ring_in(tmp_path).sigterm_stack
        monkeypatch.setattr(watch, "_SIGTERM_OUTLIVED", 0)
        wait_until(lambda: not ring_in(tmp_path).sigterm_stack)
    finally:
        recorder.close()
        signal.signal(signal.SIGTERM, earlier)


def test_a_watch_that_breaks_warns_once_and_does_not_seem_frozen(tmp_path, monkeypatch, capsys):
    recorder = FlightRecorder(tmp_path)
    monkeypatch.setattr(watch, "count_collectives", lambda: 1 / 0)
    wait_until(lambda: "no longer notes its stacks" in capsys.readouterr().err)
    assert recorder.retire(recorder.record("goes on"))
    assert ring_in(tmp_path).beat is None
    recorder.close()
    assert not capsys.readouterr().err


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")
def test_it_keeps_nothing_alive_takes_no_signal_and_leaves_nothing_behind(tmp_path):
    body = """
        import faulthandler, threading, _signal
        def state():
            counts = [len(os.listdir(f"/proc/self/{each}")) for each in ("task", "fd")]
            return counts, faulthandler.is_enabled(), _signal.signal, dict(os.environ)
        before = state()
        compile_safe_log.setup_logging("logs", flight_recorder=5)
        assert threading.enumerate() == [threading.main_thread()]
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.kill(os.getpid(), signal.SIGUSR1)
        signal.sigwait([signal.SIGUSR1])
        compile_safe_log.teardown_logging()
        deadline = time.monotonic() + 60
        while state() != before:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        compile_safe_log.setup_logging("logs", flight_recorder=5)
    """
    assert python(tmp_path, script(tmp_path, body)).stderr == ""
