"""One contender on one workload, in a process of its own that answers the coordinator's calls."""

import argparse
import contextlib
import dataclasses
import functools
import gc
import itertools
import logging
import multiprocessing.connection
import os
import time
import traceback
from pathlib import Path

import torch
import torch._inductor.config

import compile_safe_log
from compiled.contenders import CONTENDERS
from compiled.workloads import WORKLOADS

CHECKED_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Setup:
    device: str
    backend: str
    compile_mode: str | None
    threads: int


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


@functools.cache
def warm_up(device: str, backend: str) -> None:
    """Pay what a process pays once for its first compilation, which no contender is to blame for.

    It starts no thread, so the process can still be forked.
    """
    compile_safe_log.uninstall()
    torch.set_num_threads(1)
    x = torch.ones(8, 8, device=device, requires_grad=True)
    with torch._inductor.config.patch(compile_threads=1):
        torch.compile(lambda x: (x @ x).sin().sum(), backend=backend)(x)
    torch.compiler.reset()


class Sink(logging.Handler):
    """Formats each message, as any handler must, but does no I/O, which would hide the rest."""

    def __init__(self) -> None:
        super().__init__()
        self.kept = None

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if self.kept is not None:
            self.kept.append(f"{record.levelname} {record.name} {message}")


class Trial:
    def start(self, workload: str, contender: str, setup: Setup, folder: Path) -> dict:
        """Compile, and run the steps whose records and results are held against eager's."""
        way = CONTENDERS[contender]
        self._is_cuda = setup.device == "cuda"
        # One thread's CPU time leaves out the waits for a machine that has other work.
        self._clock = time.perf_counter if self._is_cuda or setup.threads > 1 else time.thread_time
        warm_up(setup.device, setup.backend)
        torch.set_num_threads(setup.threads)
        torch.manual_seed(0)
        with torch.device(setup.device):
            model, step = WORKLOADS[workload].build(way.source, folder)
        self._sink = sink = Sink()
        for name, level in (("mlp", "INFO"), ("transformers", "WARNING"), ("diffusers", "WARNING")):
            logger = logging.getLogger(name)
            logger.handlers, logger.propagate = [sink], False
            logger.setLevel(level)
        way.prepare()
        if way.compiles:
            model = torch.compile(model, backend=setup.backend, mode=setup.compile_mode)
        self._step = functools.partial(step, model)
        if way.compiles and setup.compile_mode == "reduce-overhead":
            self._step = lambda: (torch.compiler.cudagraph_mark_step_begin(), step(model))[1]

        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "cache")
        os.environ["TRITON_CACHE_DIR"] = str(folder / "cache" / "triton")
        gc.freeze()  # a full collection of torch's own objects would land on a random contender
        sink.kept = records = []
        with compile_safe_log.count_graph_breaks() as report:
            started = time.perf_counter()
            results = [self._step().flatten()[:64].tolist() for _ in range(CHECKED_STEPS)]
            first_steps = time.perf_counter() - started
        sink.kept = None
        gc.collect()
        gc.freeze()
        step_seconds = self.time_steps(CHECKED_STEPS)
        return {
            "graphs": report.graphs,
            "breaks": len(report.breaks),
            "recompiles": sum(item.count for item in report.recompilations),
            "fallbacks": len(report.fallbacks),
            "report": str(report),
            "compile_seconds": first_steps - CHECKED_STEPS * step_seconds,
            "step_seconds": step_seconds,
            "records": records,
            "results": results,
        }

    def time_steps(self, steps: int) -> float:
        step = self._step
        if steps > 1:  # another process has just had the CPU's caches, which a short step feels
            step()
        self._synchronise()
        started = self._clock()
        for _ in range(steps):
            step()
        self._synchronise()
        return (self._clock() - started) / steps

    def peak_bytes(self) -> int:
        """On a CPU, the most that a step's own tensors hold at once. On CUDA, all it reserves."""
        if self._is_cuda:  # CUDA graphs allocate nothing while they replay
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            self.time_steps(1)
            return torch.cuda.max_memory_reserved()
        return peak_cpu_bytes(self._step)

    def _synchronise(self) -> None:
        if self._is_cuda:
            torch.cuda.synchronize()


def peak_cpu_bytes(step) -> int:
    """The most that the tensors which a step makes hold at once."""
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))
    return max(itertools.accumulate(changes, initial=0))


def serve(connection, output: Path) -> None:
    """Answer `(method, arguments)` with `(error, result)` until the process is ended."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)  # so that its C++ compilers can be ended with it
    with output.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    trial = Trial()
    # A fork holds the coordinator's end of the pipe too, so the pipe never tells of its death.
    coordinator = multiprocessing.parent_process().sentinel
    with contextlib.suppress(EOFError):
        while coordinator not in multiprocessing.connection.wait([connection, coordinator]):
            method, arguments = connection.recv()
            try:
                connection.send((None, getattr(trial, method)(*arguments)))
            except Exception as error:
                traceback.print_exc()
                first_line = str(error).strip().partition("\n")[0]
                connection.send((f"{type(error).__name__}: {first_line}", None))
