"""Bring many tensors to the host in one transfer, each whole or as much as printing it shows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from compile_safe_log._dynamo.internals import names

_INDENT = len("tensor(")
_DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    | {torch.complex64, torch.complex128}
)


def can_transfer(value: object) -> bool:
    """Return whether a value is a plain, dense tensor that can be packed with others."""
    if type(value) is not torch.Tensor or names.is_functorch_wrapped_tensor(value):
        return False
    is_dense = value.layout is torch.strided and not value.is_nested
    return is_dense and value.dtype in _DTYPES and not value.requires_grad and value.numel() > 0


class Packed:
    """The values of tensors that are on one device, copied into one run of bytes there."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._shapes = [tensor.shape for tensor in tensors]
        self._by_dtype: dict[torch.dtype, list[int]] = {}
        for index, tensor in enumerate(tensors):
            self._by_dtype.setdefault(tensor.dtype, []).append(index)
        # The widest go first, so that the bytes of each dtype start at a multiple of its size.
        self._by_dtype = dict(sorted(self._by_dtype.items(), key=lambda item: -item[0].itemsize))
        runs = [
            _join([tensors[index] for index in indexes]).view(torch.uint8)
            for indexes in self._by_dtype.values()
        ]
        self._lengths = [len(run) for run in runs]
        self.bytes = torch.cat(runs) if runs[1:] else runs[0]

    def unpack(self, packed: torch.Tensor) -> list[torch.Tensor]:
        """Return the tensors as views of the bytes, or of a copy of those."""
        found, shapes = [packed] * len(self._shapes), self._shapes
        runs = packed.split_with_sizes(self._lengths) if self._lengths[1:] else [packed]
        for run, (dtype, indexes) in zip(runs, self._by_dtype.items(), strict=True):
            if any(shapes[index] for index in indexes):
                flat = run.view(dtype).split_with_sizes([shapes[n].numel() for n in indexes])
                parts = [part.view(shapes[n]) for n, part in zip(indexes, flat, strict=True)]
            else:
                parts = list(run.view(dtype).unbind())
            for index, part in zip(indexes, parts, strict=True):
                found[index] = part
        return found


def _join(tensors: list[torch.Tensor]) -> torch.Tensor:
    if any(tensor.ndim for tensor in tensors):
        return torch.cat([tensor.reshape(-1) for tensor in tensors])
    return torch.stack(tensors)


def to_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return copies of tensors that are on one device."""
    packed = Packed(tensors)
    return packed.unpack(packed.bytes.cpu())


def bring_numbers(values: list[Any], places: Sequence[int]) -> None:
    """Bring those of the tensors at `places` that are one number to the host, all at once."""
    small = [n for n in places if can_transfer(values[n]) and values[n].numel() == 1]
    for device in {values[n].device for n in small}:
        group = [n for n in small if values[n].device == device]
        for place, copy in zip(group, to_host([values[n] for n in group]), strict=True):
            values[place] = copy


def print_limits() -> tuple[float, int]:
    """Return the most elements that are printed whole, and how many at each edge of more."""
    return names.print_options.threshold, names.print_options.edgeitems


def shown_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return the edges that printing shows, with one element between them for the dots."""
    most, edge = print_limits()
    for dim, length in enumerate(tensor.shape if tensor.numel() > most else ()):
        if length > 2 * edge + 1:
            ends = tensor.narrow(dim, 0, edge + 1), tensor.narrow(dim, length - edge, edge)
            tensor = torch.cat(ends, dim)
    return tensor


def text_of(tensor: torch.Tensor, shown: torch.Tensor) -> str:
    """Return `repr(tensor)`, with the elements taken from `shown`."""
    most, edge = print_limits()
    if shown.shape != tensor.shape:  # widen the dots until PyTorch leaves them out again
        dim = next(dim for dim in range(shown.ndim) if shown.size(dim) != tensor.size(dim))
        more = int(most) * shown.size(dim) // shown.numel()
        indexes = [*range(edge), *[edge] * more, *range(edge, 2 * edge + 1)]
        shown = shown.index_select(dim, torch.tensor(indexes, device="cpu"))
    describe: Callable[..., str] = tensor.__repr__
    return describe(tensor_contents=names.elements_as_text(shown, _INDENT))
