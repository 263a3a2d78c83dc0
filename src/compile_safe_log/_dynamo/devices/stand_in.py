"""Count a plan's reads of the device, and let the CPU stand in for a GPU where there is none."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from compile_safe_log._dynamo.devices import hardware, late, replay, transfers

_READS = frozenset(
    {"item", "tolist", "cpu", "numpy", "nonzero", "equal", "allclose", "__repr__", "__format__"}
    | {"__bool__", "__float__", "__int__", "__index__", "__complex__"}
)


class ReadCounter(TorchFunctionMode):
    """Takes every tensor to be on the device, except those that come from a call of `cpu()`."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []  # of each tensor read, in bytes
        self.is_on = False
        self.on_host: dict[int, torch.Tensor] = {}

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        result = function(*args, **kwargs)
        if torch.compiler.is_compiling():  # a call has run other compiled code
            return result
        is_on_host = any(id(item) in self.on_host for item in _flat(args))
        if name in _READS and not is_on_host and kwargs.get("tensor_contents") is None:
            self.sizes.append(args[0].numel() * args[0].itemsize)
            if name == "cpu":
                result, is_on_host = result.clone(), True
        if is_on_host:
            self.on_host |= {id(t): t for t in _flat([result]) if isinstance(t, torch.Tensor)}
        return result


def _flat(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, (tuple, list)) else [value]


class Copy:
    """A copy to the host, which holds zeros until it is told to end, or is waited for."""

    def __init__(self, tensor: torch.Tensor, waits: list[int]) -> None:
        self.host, self._source, self._waits = torch.zeros_like(tensor), tensor, waits
        self._has_ended = False

    def end(self) -> None:
        """Let the values arrive."""
        self.host.untyped_storage().copy_(self._source.untyped_storage())
        self._has_ended = True

    def query(self) -> bool:
        """Return whether they have."""
        return self._has_ended

    def synchronize(self) -> None:
        """Count a wait, and let them."""
        self._waits.append(self.host.nbytes)
        self.end()


class Waits(list[int]):
    """The size of each read that has made the host wait."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: list[Copy] = []

    def let_copies_end(self) -> None:
        """Let the values of all late calls so far arrive."""
        while self.copies:
            self.copies.pop(0).end()


@contextlib.contextmanager
def counting_reads(device: str) -> Iterator[Waits]:
    """Yield the waits that plans cause. Compile and run inside the block."""
    counter, waits = ReadCounter(), Waits()
    counter.sizes, start_real_copy = waits, hardware.start_copy

    def counted(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            if counter.is_on:  # a second one would count each read again
                return function(*arguments)
            counter.is_on = True
            try:
                with counter:
                    return function(*arguments)
            finally:
                counter.is_on = False

        return run

    def start_copy(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        if device == "cpu":
            waits.copies.append(event := Copy(tensor, waits))
            host = event.host
        else:
            host, event = start_real_copy(tensor)
        counter.on_host[id(host)] = host
        return host, event

    with (
        mock.patch.object(hardware, "is_gpu", lambda other: other.type == device),
        mock.patch.object(hardware, "start_copy", start_copy),
        mock.patch.object(replay, "run", counted(replay.run)),
        mock.patch.object(late, "make_calls", counted(late.make_calls)),
        mock.patch.object(transfers, "bring_numbers", counted(transfers.bring_numbers)),
    ):
        yield waits


def capturing() -> contextlib.AbstractContextManager[object]:
    """Have plans believe that a stream is being captured."""
    return mock.patch.object(hardware, "is_capturing", lambda: True)


@contextlib.contextmanager
def cuda_graphs() -> Iterator[Callable[..., Any]]:
    """Put a likeness in the place of `CUDAGraph`, and yield a backend that it can capture."""
    open_graphs: list[Any] = []

    class Graph:
        def capture_begin(self) -> None:
            self.work: list[tuple[Any, Any, Any]] = []
            open_graphs.append(self)

        def capture_end(self) -> None:
            open_graphs.pop()

        def replay(self) -> None:
            for graph, inputs, outputs in self.work:
                for output, value in zip(outputs, graph(*inputs), strict=True):
                    output.copy_(value)

    def backend(graph: Any, _: object) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            outputs = graph(*inputs)
            for capture in open_graphs:
                capture.work.append((graph, inputs, outputs))
            return outputs

        return run

    with (
        mock.patch.object(torch.cuda, "CUDAGraph", Graph),
        mock.patch.object(hardware, "is_capturing", lambda: bool(open_graphs)),
    ):
        yield backend


@contextlib.contextmanager
def capture_of(graph: Any) -> Iterator[None]:
    """Do for that likeness what `torch.cuda.graph` does."""
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()
