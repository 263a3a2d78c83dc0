"""Count a plan's reads of the device, and let the CPU stand in for a GPU where there is none."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from compile_safe_log._dynamo.devices import hardware, replay, transfers

_READS = frozenset(
    {"item", "tolist", "cpu", "numpy", "nonzero", "equal", "allclose", "__repr__", "__format__"}
    | {"__bool__", "__float__", "__int__", "__index__", "__complex__"}
)


class ReadCounter(TorchFunctionMode):
    """Takes every tensor to be on the device, except those that come from a call of `cpu()`."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []  # of each tensor read, in bytes
        self._on_host: dict[int, torch.Tensor] = {}

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        result = function(*args, **kwargs)
        is_on_host = any(id(item) in self._on_host for item in _flat(args))
        if name in _READS and not is_on_host and kwargs.get("tensor_contents") is None:
            self.sizes.append(args[0].numel() * args[0].itemsize)
            if name == "cpu":
                result, is_on_host = result.clone(), True
        if is_on_host:
            self._on_host |= {id(t): t for t in _flat([result]) if isinstance(t, torch.Tensor)}
        return result


def _flat(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, (tuple, list)) else [value]


@contextlib.contextmanager
def counting_reads(device: str) -> Iterator[list[int]]:
    """Yield the size of each read that plans make. Compile and run inside the block."""
    counter = ReadCounter()

    def counted(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            with counter:
                return function(*arguments)

        return run

    with (
        mock.patch.object(hardware, "is_gpu", lambda other: other.type == device),
        mock.patch.object(replay, "run", counted(replay.run)),
        mock.patch.object(transfers, "bring_numbers", counted(transfers.bring_numbers)),
    ):
        yield counter.sizes


def capturing() -> contextlib.AbstractContextManager[object]:
    """Have plans believe that a stream is being captured."""
    return mock.patch.object(hardware, "is_capturing", lambda: True)
