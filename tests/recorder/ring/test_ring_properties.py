import contextlib
import io
import json
import logging
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, initialize, invariant, rule
from recorder.ring_files import ring_in

from compile_safe_log import FlightRecorder
from compile_safe_log._cli import main
from compile_safe_log._recorder.ring import layout
from compile_safe_log._terminal import UNSAFE

KEPT = 3  # few enough for the machine to run out of them


@dataclass(eq=False)
class Modelled:
    name: str
    trace: tuple | None
    is_open: bool
    is_loose: bool = False  # made by record(), not by a span


class RingAgainstLists(RuleBasedStateMachine):
    traces = Bundle("traces")

    def __init__(self):
        super().__init__()
        self.folder = tempfile.mkdtemp()
        self.recorder = None
        self.ring, self.kept = [], []
        self.epoch = self.next_id = 0

    @initialize(capacity=st.integers(1, 5))
    def start(self, capacity):
        self.capacity = capacity
        self.recorder = FlightRecorder(self.folder, capacity)

    def add(self, entry):
        loose = [each for each in self.kept + self.ring if each.is_open and each.is_loose]
        if entry.is_loose and len(loose) == self.capacity:
            loose[0].is_open = False
            self.kept = [each for each in self.kept if each.is_open]
        self.ring.append(entry)
        if len(self.ring) > self.capacity and (overtaken := self.ring.pop(0)).is_open:
            self.kept.append(overtaken)
        if len(self.kept) > KEPT:
            self.kept.remove(next((each for each in self.kept if each.is_loose), overtaken))

    @rule(target=traces, name=st.sampled_from("abcde"), is_loose=st.booleans())
    def record(self, name, is_loose):
        with mock.patch.object(layout, "KEPT_SLOTS", KEPT):
            trace = self.recorder.record(name) if is_loose else self.recorder.span(name).__enter__()
        assert trace == (self.next_id, self.epoch)
        self.next_id += 1
        self.add(Modelled(name, trace, is_open=True, is_loose=is_loose))
        return trace

    @rule(times=st.integers(1, 7))
    def log(self, times):
        for _ in range(times):
            with mock.patch.object(layout, "KEPT_SLOTS", KEPT):
                self.recorder.handle(logging.LogRecord("job", 20, "job.py", 1, "m", None, None))
            self.add(Modelled("job.py:1", None, is_open=False))

    @rule(trace=traces, form=st.sampled_from(["whole", "two arguments", "bare id"]))
    def retire(self, trace, form):
        arguments = {"whole": [trace], "two arguments": trace, "bare id": [trace.id]}[form]
        meant = (trace.id, self.epoch) if form == "bare id" else trace
        entry = next((e for e in self.kept + self.ring if e.trace == meant and e.is_open), None)
        path = Path(ring_in(self.folder).file.path)
        before = path.read_bytes()[layout.KEPT_AT : layout.watch_at(self.capacity)]
        assert self.recorder.retire(*arguments) is (entry is not None)
        if entry is None:
            assert path.read_bytes()[layout.KEPT_AT : layout.watch_at(self.capacity)] == before
        else:
            entry.is_open = False
            self.kept = [each for each in self.kept if each is not entry]

    @rule()
    def reset(self):
        self.recorder.reset()
        self.epoch, self.next_id, self.kept = self.epoch + 1, 0, []
        for entry in self.ring:
            entry.is_open = False

    @rule()
    def close_as_dict_config_does(self):
        self.recorder.close()

    @invariant()
    def the_file_says_what_the_model_does(self):
        ring = ring_in(self.folder)
        found = [
            (each.name, None if each.span_id is None else (each.span_id, each.epoch), each.is_open)
            for each in ring.entries
        ]
        older, recent = found[: -self.capacity], found[-self.capacity :]
        assert recent == [(each.name, each.trace, each.is_open) for each in self.ring]
        assert [trace for _, trace, is_open in older if is_open] == [e.trace for e in self.kept]
        assert not ring.damage

    def teardown(self):
        if self.recorder:
            self.recorder.close()
        shutil.rmtree(self.folder)


TestRingAgainstLists = RingAgainstLists.TestCase
TestRingAgainstLists.settings = settings(max_examples=100, stateful_step_count=40)

CAPACITY = 4
WRITTEN = (
    0,
    32,
    2064,
    layout.STACK_AT,
    layout.KEPT_AT,
    *range(layout.RING_AT, layout.watch_at(CAPACITY), 512),
    *range(layout.watch_at(CAPACITY), layout.file_size(CAPACITY), layout.WATCH_SIZE),
)
OFFSETS = st.builds(int.__add__, st.sampled_from(WRITTEN), st.integers(0, 90)) | st.integers(
    0, layout.file_size(CAPACITY)
)


def diagnose(folder, *options):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["diagnose", str(folder), "--stalled-after=0", *options]) in (0, 1)
    return out.getvalue()


@settings(max_examples=200)
@given(st.lists(st.tuples(OFFSETS, st.binary(min_size=1, max_size=12))), st.none() | OFFSETS)
def test_no_damage_crashes_the_reader_or_invents_an_entry(damage, length):
    with tempfile.TemporaryDirectory() as folder:
        recorder = FlightRecorder(folder, CAPACITY)
        recorder.record("outer")
        for step in range(5):
            recorder.retire(recorder.record("inner", step=step))
        recorder.close()
        ring = ring_in(folder)
        written = {(entry.sequence, entry.name, entry.text) for entry in ring.entries}
        data = bytearray(Path(ring.file.path).read_bytes())
        for offset, junk in damage:
            data[offset : offset + len(junk)] = junk
        Path(ring.file.path).write_bytes(data[:length])

        assert not UNSAFE.search(diagnose(folder).replace("\n", ""))
        report = json.loads(diagnose(folder, "--json"))
    assert len(report["ranks"]) + len(report["unreadable"]) == 1
    for rank in report["ranks"]:
        assert {
            (each["sequence"], each["name"], each["text"]) for each in rank["entries"]
        } <= written
