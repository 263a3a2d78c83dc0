"""Run all contenders on one workload, taking turns, so that noise falls on each alike."""

import collections
import contextlib
import dataclasses
import importlib
import itertools
import math
import multiprocessing
import os
import random
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from compiled import worker
from compiled.contenders import CONTENDERS
from compiled.workloads import WORKLOADS

_TURN_SECONDS = 0.02
_AT_ONCE = min(4, os.cpu_count() or 1)
_DECIMAL = re.compile(r"-?\d+\.\d+")


class ContenderFailed(Exception):
    pass


class _Process:
    def __init__(self, context, folder: Path, timeout: float) -> None:
        self.folder = folder
        self._timeout = timeout
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=worker.serve, args=(theirs, folder / "output"))
        self._process.start()
        theirs.close()

    def call(self, method: str, *arguments):
        self.ask(method, *arguments)
        return self.answer()

    def ask(self, method: str, *arguments) -> None:
        with contextlib.suppress(OSError):  # answer() tells of a process that has died
            self._connection.send((method, arguments))

    def answer(self):
        try:
            if not self._connection.poll(self._timeout):
                raise ContenderFailed(f"no answer in {self._timeout:g} s; see --timeout")
            error, result = self._connection.recv()
        except (EOFError, OSError):
            raise ContenderFailed("its process died") from None
        if error:
            raise ContenderFailed(error)
        return result

    def end(self) -> None:
        if self._process.is_alive():
            with contextlib.suppress(AttributeError, ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        self._process.join()


@dataclasses.dataclass
class Race:
    workload: str
    setup: worker.Setup
    timeout: float
    scratch: Path
    say: Callable[[str], None]
    _entries: dict[str, dict] = dataclasses.field(default_factory=dict)
    _running: dict[str, _Process] = dataclasses.field(default_factory=dict)

    def run(self, contenders: list[str], cold: list[str], cold_runs: int, rounds: int) -> dict:
        """Each contender's measurements. Those in `cold` compile with empty caches."""
        workload = WORKLOADS[self.workload]
        for module in workload.modules:
            importlib.import_module(module)  # once, for all that are forked
        contenders = [name for name in contenders if CONTENDERS[name].source in workload.forms]
        if self.setup.backend == "inductor":  # which cannot compile a leaf function, up to 2.16
            contenders = [name for name in contenders if name != "leaf-function"]
        self._entries = {name: {"cold_compile_seconds": []} for name in contenders}
        try:
            # The cold go first and alone, and leave their kernels to the rest.
            for name in [name for name in contenders if name in cold] * cold_runs:
                if "error" not in self._entries[name]:
                    self._launch(name, is_cold=True)
                    self._await(name, is_cold=True)
            self._compile_untimed([name for name in contenders if name not in cold])
            self._time(rounds)
        finally:
            for process in self._running.values():
                process.end()
        _hold_against_eager(self._entries)
        return self._entries

    def _compile_untimed(self, contenders: list[str]) -> None:
        # Plain shares no graph with the others, so it compiles beside them. Most of those wait for
        # the kernels of `deleted`, and then go several at a time.
        if "plain" in contenders:
            self._launch("plain", is_cold=False)
        first = [name for name in contenders if name in ("eager", "deleted")]
        rest = [name for name in contenders if name not in (*first, "plain")]
        for batch in (first, *(rest[n : n + _AT_ONCE] for n in range(0, len(rest), _AT_ONCE))):
            for name in batch:
                self._launch(name, is_cold=False)
            for name in batch:
                self._await(name, is_cold=False)
        if "plain" in contenders:
            self._await("plain", is_cold=False)

    def _launch(self, name: str, is_cold: bool) -> None:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        (self.scratch / "cache").mkdir(exist_ok=True)
        if not is_cold:
            (folder / "cache").symlink_to(self.scratch / "cache")
        if name in self._running:
            self._running[name].end()
        self._running[name] = _Process(self._context(), folder, self.timeout)
        self._running[name].ask("start", self.workload, name, self.setup, folder)

    def _await(self, name: str, is_cold: bool) -> None:
        with self._failure_noted(name):
            seen, entry = self._running[name].answer(), self._entries[name]
            seconds = seen.pop("compile_seconds")
            if is_cold:
                entry["cold_compile_seconds"].append(seconds)
                if (cache := self._running[name].folder / "cache").exists():
                    shutil.copytree(cache, self.scratch / "cache", dirs_exist_ok=True)
            steps = math.ceil(_TURN_SECONDS / seen["step_seconds"])
            entry.update(seen, steps_per_round=steps, step_seconds=[])
            self.say(f"  {name}: ready in {seconds:.1f} s{', cold' if is_cold else ''}")

    def _time(self, rounds: int) -> None:
        self.say(f"  timing, {rounds} rounds")
        order = random.Random(0)
        for _ in range(rounds):
            for name in order.sample(sorted(self._running), len(self._running)):
                entry = self._entries[name]
                with self._failure_noted(name):
                    seconds = self._running[name].call("time_steps", entry["steps_per_round"])
                    entry["step_seconds"].append(seconds)
        for name in list(self._running):  # last, because the profiler may leave a cost behind
            with self._failure_noted(name):
                self._entries[name]["peak_bytes"] = self._running[name].call("peak_bytes")

    @contextlib.contextmanager
    def _failure_noted(self, name: str):
        try:
            yield
        except ContenderFailed as failure:
            self.say(f"  {name} failed: {failure}")
            process = self._running.pop(name)
            process.end()
            output = process.folder / "output"
            tail = output.read_text(errors="replace")[-4000:] if output.exists() else ""
            self._entries[name] = {"error": str(failure), "output": tail}

    def _context(self):
        # Forking saves each contender seconds of imports and warm-up, but CUDA does not survive it.
        if self.setup.device == "cpu" and sys.platform == "linux" and not torch.cuda.is_available():
            worker.warm_up(self.setup.device, self.setup.backend)
            return multiprocessing.get_context("fork")
        return multiprocessing.get_context("spawn")


def _hold_against_eager(entries: dict[str, dict]) -> None:
    if "error" in entries["eager"]:
        raise ContenderFailed(f"eager, the reference, failed: {entries['eager']['error']}")
    records, results = entries["eager"]["records"], entries["eager"]["results"]
    for entry in entries.values():
        if "error" not in entry:
            logged = entry.pop("records")
            entry["records_expected"] = len(records)
            entry["records_delivered"] = delivered = count_delivered(records, logged)
            entry["records_unexpected"] = len(logged) - delivered
            pairs = zip(
                *map(itertools.chain.from_iterable, (results, entry.pop("results"))), strict=True
            )
            entry["results_match"] = all(_is_close(*pair) for pair in pairs)


def count_delivered(expected: list[str], logged: list[str]) -> int:
    """How many of eager's records arrived, allowing for rounding in compiled arithmetic."""
    waiting = collections.defaultdict(list)
    for record in expected:
        waiting[_DECIMAL.sub("#", record)].append(_numbers(record))
    delivered = 0
    for record in logged:
        candidates = waiting[_DECIMAL.sub("#", record)]
        for index, numbers in enumerate(candidates):
            if all(map(_is_close, numbers, _numbers(record))):
                del candidates[index]
                delivered += 1
                break
    return delivered


def _numbers(record: str) -> list[float]:
    return [float(text) for text in _DECIMAL.findall(record)]


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-3, abs_tol=2e-4)
