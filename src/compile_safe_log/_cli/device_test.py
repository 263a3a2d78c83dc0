"""The checks of `doctor --device`. Each takes "cuda", or "cpu" to have the CPU stand in for it.

A check returns what it saw, or None if it needs a real GPU, or raises.
"""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

import compile_safe_log
from compile_safe_log._breaks import count_graph_breaks
from compile_safe_log._dynamo.devices import stand_in
from compile_safe_log._dynamo.internals import names

_log = logging.getLogger("doctor.device")
_filtered = _log.getChild("filtered")
_filtered.addFilter(logging.Filter("no such logger"))
_Step = Callable[[torch.Tensor], torch.Tensor]
_SIDE = 512


class _Kept(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[logging.LogRecord] = []
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)
        self.messages.append(record.getMessage())


@contextlib.contextmanager
def _keeping(logger: logging.Logger = _log) -> Iterator[_Kept]:
    kept, before = _Kept(), (logger.handlers, logger.propagate, logger.level)
    logger.handlers, logger.propagate = [kept], False
    logger.setLevel(logging.INFO)
    try:
        yield kept
    finally:
        compile_safe_log.flush()
        logger.handlers, logger.propagate, level = before
        logger.setLevel(level)


def _compile(
    step: _Step, backend: Any = "aot_eager", rules: str = "defer", **options: Any
) -> _Step:
    compile_safe_log.install(rules, disable_logs=False, exclude_methods="")
    torch.compiler.reset()
    options.setdefault("fullgraph", True)
    return torch.compile(step, backend=backend, **options)


def _blocks(x: torch.Tensor) -> torch.Tensor:
    for index in range(4):
        x = x + 1
        _log.info("%d: %s %.1f %s %s", index, x.max(), x.min(), x[0, :3].tolist(), x)
        if x.max() == 100:
            _log.warning(f"reached {x[0, :4]} and {x[1, :4].long()}")
    return x * 2


def _unseen(x: torch.Tensor) -> torch.Tensor:
    _filtered.info("%s", x.sum())
    return x * 2


def _expect(got: object, expected: object, what: str) -> None:
    if got != expected:
        raise AssertionError(f"expected {what} to be {expected!r}, got {got!r}")


def _eager_messages(step: _Step, x: torch.Tensor) -> list[str]:
    with _keeping() as kept:
        step(x)
    return kept.messages


@contextlib.contextmanager
def _counting_waits(device: str) -> Iterator[list[warnings.WarningMessage]]:
    """CUDA's own count, which also sees a wait that the package does not know of."""
    with warnings.catch_warnings(record=True) as seen, contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore")  # such as the notice that the debug mode is a prototype
        warnings.filterwarnings("always", ".*called a synchronizing (CUDA|HIP) operation")
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield seen


def _count_transfers(step: _Step, x: torch.Tensor) -> int:
    device, eager = x.device.type, _eager_messages(step, x)
    with stand_in.counting_reads(device) as reads:
        compiled = _compile(step)
        with _keeping():
            compiled(x)
        reads.clear()
        with _keeping() as kept, _counting_waits(device) as waits:
            compiled(x)
    _expect(kept.messages, eager, "the text")
    _expect(len(waits), len(reads) if device == "cuda" else 0, "CUDA's count of waits")
    _expect(sum(reads) < x.nbytes // 100, True, "that only corners are copied")
    return len(reads)


def _check_transfers(device: str) -> str:
    x = torch.zeros(_SIDE, _SIDE, device=device)
    counts = [_count_transfers(*case) for case in ((_blocks, x), (_blocks, x + 98), (_unseen, x))]
    _expect(counts, [1, 2, 0], "the numbers of transfers")
    return "1 for 4 calls, 2 if a guard fires, 0 if filtered out, and eager's text"


def _check_capture(device: str) -> str:
    x = torch.zeros(8, 8, device=device)
    with stand_in.counting_reads(device) as reads, _keeping():
        compiled = _compile(_blocks)
        compiled(x)
        reads.clear()
        with _keeping(logging.getLogger("compile_safe_log")) as said:
            for _ in range(2):
                graph = torch.cuda.CUDAGraph() if device == "cuda" else None
                with stand_in.capturing() if graph is None else torch.cuda.graph(graph):
                    result = compiled(x)
        if graph is not None:
            graph.replay()
    _expect(len(reads), 0, "the number of reads")
    _expect([text.count("Logger.") for text in said.messages], [2], "the calls in each warning")
    _expect(result[0, 0].item(), 8.0, "the result")
    return "nothing read, and one warning that names the calls"


def _check_late(device: str) -> str:
    inputs = [torch.full((8, 8), float(start), device=device) for start in range(94, 100)]
    expected = [text for x in inputs for text in _eager_messages(_blocks, x)]
    with stand_in.counting_reads(device) as reads:
        compiled = _compile(_blocks, rules="late")
        with _keeping():
            compiled(inputs[0])
        reads.clear()
        with _keeping() as kept:
            with _counting_waits(device) as waits:
                for x in inputs:
                    compiled(x)
            _expect(len(reads) + len(waits), 0, "the number of waits")
            compile_safe_log.flush()
    _expect(kept.messages, expected, "the text")
    return "no wait in 6 steps, and eager's text after flush()"


def _check_replay(device: str) -> str:
    x, starts = torch.zeros(8, 8, device=device), (1, 97, 3)
    expected = [text for start in starts for text in _eager_messages(_blocks, x + start)]
    graphs: Any = stand_in.cuda_graphs() if device == "cpu" else contextlib.nullcontext("aot_eager")
    with stand_in.counting_reads(device), graphs as backend:
        compiled, graph = _compile(_blocks, backend, "late"), torch.cuda.CUDAGraph()
        with _keeping():
            compiled(x)
        with _keeping() as kept:
            with stand_in.capture_of(graph) if device == "cpu" else torch.cuda.graph(graph):
                compiled(x)
            for start in starts:
                x.fill_(start)
                graph.replay()
            compile_safe_log.flush()
    _expect(kept.messages, expected, "the text")
    return "each replay of a captured graph logs its own values"


def _check_nodes(_: str) -> str:
    seen: set[str] = set()
    on_host = torch.tensor(3)

    def step(x: torch.Tensor) -> torch.Tensor:
        _log.info("%s %s %d %f", on_host, x.sum().to("cpu"), x.shape[0], x.numel() * 4 / 1e6)
        return x + 1

    def inspect_graph(graph: torch.fx.GraphModule, _: object) -> Any:
        fakes = (
            node.meta.get("example_value") for node in graph.graph.nodes if node.op != "placeholder"
        )
        seen.update(fake.device.type for fake in fakes if isinstance(fake, torch.Tensor))
        return lambda *_: [torch.zeros(())] * len(list(graph.graph.nodes)[-1].args[0])

    with names.FakeTensorMode(allow_non_fake_inputs=True):
        fake = torch.ones(4, device="cuda")
    with _keeping():
        _compile(step, inspect_graph, dynamic=True)(fake)
    _expect(seen, {"cuda"}, "the devices in the graph")
    return "none added to a graph of fake CUDA tensors"


def _check_side_stream(device: str) -> str | None:
    if device != "cuda":
        return None
    side = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def step(x: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(side):
            y = x @ x
            _log.info("%s", y[0, 0])
        torch.cuda.current_stream().wait_stream(side)
        return y

    x = torch.ones(8 * _SIDE, 8 * _SIDE, device=device)
    torch.cuda.synchronize()
    with _keeping() as kept, count_graph_breaks() as report:
        _compile(step, fullgraph=False)(x)
    _expect(kept.messages, _eager_messages(step, x), "the text")
    _expect(len(report.deferred), 0, "the number of deferred calls")
    return "the call is left in its place"


def _check_reduce_overhead(device: str) -> str | None:
    if device != "cuda":
        return None
    compiled = _compile(_blocks, "inductor", mode="reduce-overhead")
    inputs = [torch.full((8, 8), float(start), device=device) for start in range(94, 100)]
    skips = names.counters["inductor"]["cudagraph_skips"]
    with _keeping() as kept:
        for x in inputs:
            torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
            compiled(x)
    expected = [text for x in inputs for text in _eager_messages(_blocks, x)]
    _expect([record.getMessage() for record in kept.records], expected, "the kept records")
    _expect(names.counters["inductor"]["cudagraph_skips"], skips, "Inductor's count of skips")
    return "no CUDA graph skipped, and records outlive the replays"


CHECKS: dict[str, Callable[[str], str | None]] = {
    "transfers": _check_transfers,
    "CPU nodes": _check_nodes,
    "side stream": _check_side_stream,
    "reduce-overhead": _check_reduce_overhead,
    "late": _check_late,
    # These come last, because a capture that fails leaves CUDA unusable.
    "replay": _check_replay,
    "capture": _check_capture,
}
