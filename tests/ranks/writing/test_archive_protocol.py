"""The real archiving code, run by many processes at once, one file-system call at a time.

Each process is a thread that stops before every call, until Hypothesis picks it or kills it.
"""

import contextlib
import os
import shutil
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from compile_safe_log._ranks.identity.launch import Launch
from compile_safe_log._ranks.identity.launchers import Placement
from compile_safe_log._ranks.identity.placement import tracker
from compile_safe_log._ranks.identity.processes import ProcessId
from compile_safe_log._ranks.writing import archive, folder

FOREIGN = ("notes.txt", "rank0.log", "rank0.run0.final.log", "run_1/weights.pt")
me = threading.current_thread


class Killed(BaseException):
    pass


class Process(threading.Thread):
    def __init__(self, directory, launch, rank, pid):
        super().__init__(daemon=True)
        self.directory, self.launch, self.rank = directory, launch, rank
        self.id = ProcessId("host", "boot", "namespace", pid, "1")
        self.run_number = self.file = self.error = None
        self.killed = self.idle = self.rename_lies = False
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        self.start()
        self._stopped.acquire()

    def run(self):
        try:
            joined = folder.Folder(self.directory, None)
            self.run_number = joined.run
            file = folder.OwnFile.new(joined, self.rank, "log")
            descriptor = file.create()
            self.file = file.name
            os.write(descriptor, self.launch.id.encode())
            os.close(descriptor)
        except Killed:
            pass
        except Exception as error:
            self.error = error
        self.idle = True
        self._stopped.release()

    def pause(self):
        if not self.killed:
            self._stopped.release()
            self._go.acquire()
        if self.killed:  # also in `finally` blocks, which a real kill skips
            raise Killed

    def step(self, times):
        for _ in range(times):
            if not self.idle:
                self._go.release()
                self._stopped.acquire()

    def kill(self):
        self.killed = True
        self.step(1)


def paused(function):
    def call(*arguments, **keywords):
        me().pause()
        return function(*arguments, **keywords)

    return call


def stale_listdir(path):
    names = os.listdir(path)
    me().pause()
    return names


def nfs_rename(source, destination):
    os.rename(source, destination)
    if me().rename_lies:  # the reply was lost, and the repeated request finds no source
        raise FileNotFoundError(source)


class SteppedOs:
    listdir = staticmethod(paused(stale_listdir))
    rename = staticmethod(paused(nfs_rename))

    def __getattr__(self, name):
        value = getattr(os, name)
        return paused(value) if callable(value) else value


class Launches(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        for name in FOREIGN:
            (self.root / name).parent.mkdir(exist_ok=True)
            (self.root / name).write_text("mine")
        self.launches, self.processes, self.warnings = [], [], []
        self.patches = contextlib.ExitStack()
        stepped = SteppedOs()
        for module, name, value in [
            (archive, "os", stepped),
            (archive, "open", paused(open)),
            (archive, "processes", SimpleNamespace(is_running=self.is_running)),
            (folder, "os", stepped),
            (folder, "warn", self.warnings.append),
            (folder.launch, "find", lambda directory, run_id: me().launch),
            (folder.launch, "first_of_rank", tuple),
            (
                folder,
                "placement",
                SimpleNamespace(current=lambda: Placement(me().rank, 0, 4), tracker=tracker),
            ),
            (folder, "processes", SimpleNamespace(identify=lambda: me().id)),
            (folder, "lifetime", SimpleNamespace(listen=lambda listener: None)),
            (folder, "_memberships", folder._Memberships()),
        ]:
            self.patches.enter_context(mock.patch.object(module, name, value, create=True))

    def is_running(self, process, observer):
        return not self.processes[process.pid].killed

    def start(self, launch, rank):
        self.processes.append(Process(str(self.root), launch, rank, len(self.processes)))
        return self.processes[-1]

    @rule(kind=st.sampled_from(["shared", "shared", "local"]), size=st.integers(1, 4))
    def launch(self, kind, size):
        self.launches.append(Launch(f"launch {len(self.launches)}", kind))
        for rank in range(size):
            self.start(self.launches[-1], rank)

    def pick(self, index):
        busy = [process for process in self.processes if not process.idle] or self.processes
        return busy[index % len(busy)]

    @precondition(lambda self: self.processes)
    @rule(turns=st.lists(st.tuples(st.integers(0, 11), st.integers(1, 12), st.booleans())))
    def interleave(self, turns):
        for index, steps, rename_lies in turns:
            process = self.pick(index)
            process.rename_lies = rename_lies
            process.step(steps)
            self.nothing_is_lost_or_misplaced()

    @precondition(lambda self: self.processes)
    @rule(index=st.integers(0, 11))
    def crash(self, index):
        self.pick(index).kill()

    @precondition(lambda self: self.launches)
    @rule(index=st.integers(0, 5))
    def end_a_launch(self, index):
        for process in self.processes:
            if process.launch is self.launches[index % len(self.launches)]:
                process.kill()

    @invariant()
    def launches_and_run_numbers_pair_up(self):
        pairs = {(p.launch.id, p.run_number) for p in self.processes if p.run_number is not None}
        assert len(pairs) == len({name for name, _ in pairs}) == len({run for _, run in pairs})
        # A rank 0 that is overtaken by the next launch cannot tell that from a reused id.
        assert all("a later run exists" in warning for warning in self.warnings)
        assert [process.error for process in self.processes if process.error] == []

    @invariant()
    def nothing_is_lost_or_misplaced(self):
        assert all((self.root / name).read_text() == "mine" for name in FOREIGN)
        slots = {path.read_text(): int(path.parent.name) for path in self.root.glob(".*/[0-9]*/id")}
        for process in self.processes:
            if process.file is None:
                continue
            name, run = str(process.file), process.run_number
            places = (self.root / name, self.root / f"run_{run}" / name)
            [path] = [path for path in places if path.exists()]
            assert path.read_text() == process.launch.id
            if path.parent != self.root:
                later = [launch for launch in self.launches if slots.get(launch.id, -1) > run]
                assert later, "only a later launch may archive"
                assert process.killed or any(launch.kind == "shared" for launch in later)

    def teardown(self):
        try:
            for process in self.processes:
                process.kill()
            # Whatever the crashes left, one more launch tidies it all up.
            self.launches.append(Launch("last", "local"))
            last = self.start(self.launches[-1], 0)
            last.step(100_000)
            self.launches_and_run_numbers_pair_up()
            self.nothing_is_lost_or_misplaced()
            left = {path.name for path in self.root.glob("rank*")}
            assert left - set(FOREIGN) == {str(last.file)}
            assert not (self.root / f"run_{last.run_number}" / str(last.file)).exists()
        finally:
            self.patches.close()
            shutil.rmtree(self.root)


TestLaunches = Launches.TestCase
TestLaunches.settings = settings(max_examples=60, stateful_step_count=25)
