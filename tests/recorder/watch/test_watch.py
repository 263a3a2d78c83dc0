"""The thread that notes where a process is."""

import functools
import io
import logging
import os
import signal
import sys
import threading
import weakref

import pytest
from ranks.rank_jobs import python, script, wait_until
from recorder.ring_files import ring_in
from tqdm import tqdm

import compile_safe_log
from compile_safe_log import FlightRecorder
from compile_safe_log._recorder.places import sight
from compile_safe_log._recorder.ring import beats
from compile_safe_log._recorder.watch import pace, watch
from compile_safe_log._recorder.watch.stacks import Sampler, blocking_method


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


def test_a_watch_that_is_over_its_budget_samples_less_often(tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "_CPU_BUDGET", 1e-9)
    recorder = FlightRecorder(tmp_path)
    recorder.record("step")
    wait_until(lambda: recorder._watch._pace.interval() > 2 * pace.SAMPLE_SECONDS)
    recorder.close()
    assert ring_in(tmp_path).beat is not None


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


def test_the_watch_goes_on_after_a_sigterm_and_forgets_one_that_is_outlived(tmp_path, monkeypatch):
    earlier = signal.signal(signal.SIGTERM, lambda *_: None)
    recorder = FlightRecorder(tmp_path)
    try:
        signal.raise_signal(signal.SIGTERM)
        assert ring_in(tmp_path).sigterm_stack
        before = wait_until(lambda: ring_in(tmp_path).beat.at_sigterm)
        recorder.record("goes on")
        wait_until(lambda: ring_in(tmp_path).beat.changes > before.changes)
        assert ring_in(tmp_path).beat.at_sigterm.changes == before.changes
        monkeypatch.setattr(watch, "_SIGTERM_OUTLIVED", 0)
        wait_until(lambda: not ring_in(tmp_path).sigterm_stack)
    finally:
        recorder.close()
        signal.signal(signal.SIGTERM, earlier)


def test_a_moving_bar_and_a_device_that_completes_collectives_are_progress(monkeypatch):
    observer, completed = watch._Observer(lambda: (0, 0)), [("9", "5")]
    monkeypatch.setattr(watch, "QUIET_SECONDS", 0)
    monkeypatch.setattr(watch, "last_queued_and_completed", lambda: [*completed])

    def has_moved_after(action):
        before = [observer.look(with_stacks=True) for _ in range(2)][-1]
        action()
        return observer.look(with_stacks=True)["changes"] > before["changes"]

    with tqdm(total=9, file=io.StringIO()) as bar:
        assert has_moved_after(bar.update) and not has_moved_after(bar.refresh)
    assert has_moved_after(lambda: completed.append(("9", "6")))


def test_a_bar_in_captured_output_is_progress_while_it_changes(tmp_path):
    body = """
        compile_safe_log.setup_logging("logs", flight_recorder=5, capture_output=True)
        ring, seen = compile_safe_log.get_flight_recorder()._ring, set()
        for percent in (1, 2, 2, 2, 3):
            print(f"\\r{percent}%", end="", file=sys.stderr)
            seen.add(ring.progress())
        assert len(seen) == 3, seen
    """
    python(tmp_path, script(tmp_path, body))


def test_what_a_rank_logs_while_it_polls_is_no_progress(tmp_path):
    def wait_for_batch():
        logging.info("not there yet")

    compile_safe_log.setup_logging(tmp_path, flight_recorder=5)
    ring = compile_safe_log.get_flight_recorder()._ring
    before = ring.progress()
    wait_for_batch()
    assert ring.progress() == (before[0] + 1, before[1])


def test_a_method_that_may_block_is_seen_only_during_its_call():
    def note(*_):
        caller = sys._getframe(1)
        seen.append(blocking_method(caller.f_code, caller.f_lasti))
        return batch

    in_c = staticmethod(functools.partial(note))
    seen, batch = [], type("Batch", (), dict.fromkeys(("to", "item", "sum"), in_c))()
    note(batch.to(os.curdir).sum().item())
    assert seen == ["to", None, "item", None]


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
