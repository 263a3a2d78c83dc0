"""Answer a plan's reads of device tensors from copies on the host, which are made in batches.

The tensors stay what they are, so a call that wants them on the device has them there. A batch
travels when the first of its tensors is read, so a record that is filtered out waits for nothing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from compile_safe_log._dynamo.devices import hardware, transfers

_Tensor = torch.Tensor
_AS_NUMBER = frozenset(
    {_Tensor.item, _Tensor.__bool__, _Tensor.__float__, _Tensor.__int__, _Tensor.__index__}
    | {_Tensor.__complex__}
)
_READS = _AS_NUMBER | {_Tensor.tolist, _Tensor.cpu, _Tensor.__repr__, _Tensor.__format__}
_SAME_VALUES = frozenset({_Tensor.clone, _Tensor.detach})
_QUESTIONS = "dim ndimension size numel nelement __len__ stride is_contiguous element_size"
_QUESTIONS += " is_floating_point is_complex"
_FIELDS = "shape ndim dtype itemsize nbytes device is_cuda is_cpu layout is_sparse requires_grad"
_ONLY_DESCRIBE = frozenset(
    {getattr(_Tensor, name) for name in _QUESTIONS.split()}
    | {getattr(_Tensor, name).__get__ for name in _FIELDS.split()}
    | {torch.clone}
)
# Packing needs room on the device. Past this many elements a wait costs less than the bytes do.
_LARGEST_PACKED = 1 << 20


@dataclasses.dataclass(eq=False, slots=True)
class Entry:
    """A tensor on the device, and what the host has of it."""

    tensor: torch.Tensor
    is_whole: bool
    batches: Sequence[list[Entry]] = ()
    host: torch.Tensor | None = None
    limits: tuple[float, int] | None = None  # of printing, if `host` is only what that shows
    may_have_changed: bool = False

    def part_to_send(self) -> torch.Tensor:
        """Return the tensor, or as much of it as printing shows."""
        is_whole = self.is_whole and self.tensor.numel() <= _LARGEST_PACKED
        part = (
            self.tensor if is_whole or not self.tensor.ndim else transfers.shown_part(self.tensor)
        )
        self.limits = None if part is self.tensor else transfers.print_limits()
        return part


def in_batches(
    values: Sequence[Any], tensors: Sequence[tuple[int, Sequence[int], bool]]
) -> list[Entry]:
    """Return an entry for each tensor of a plan's notes, with the others that travel with it."""
    entries, batches = [], dict[object, list[Entry]]()
    for place, bodies, is_whole in tensors:
        if transfers.can_transfer(tensor := values[place]):
            # One number costs nothing to bring along, and may be the test of an `elif`.
            keys = [0] if tensor.numel() == 1 or 0 in bodies else bodies
            own = [batches.setdefault((tensor.device, key), []) for key in keys]
            entries.append(Entry(tensor, is_whole, own))
            for batch in own:
                batch.append(entries[-1])
    return entries


class BatchedReads(TorchFunctionMode):
    """Serves handlers and the libraries of the family table, which only read their tensors.

    Any other code may write to one in a way that no mode sees, so it gets a copy from `torch.clone`
    that has no entry.
    """

    def __init__(self, entries: Sequence[Entry], are_private: bool = False) -> None:
        """`are_private` says that no replay will overwrite the tensors, so they need no copy."""
        super().__init__()
        self._are_private = are_private
        # Each tensor is kept, so that its id is not used again.
        self._held = {id(entry.tensor): (entry.tensor, entry) for entry in entries}

    def __exit__(self, *error: Any) -> None:
        """Let go of the tensors, which a traceback that a handler keeps must not hold."""
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        for _, entry in self._held.values():
            entry.batches = ()
        self._held.clear()

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or function in _ONLY_DESCRIBE:
            return function(*args, **kwargs)
        if function in _READS and not any(kwargs.values()):
            return self._read(function, *args)
        if function in _SAME_VALUES and len(args) == 1 and (entry := self._entry_of(args[0])):
            same = args[0] if self._are_private and not kwargs else function(*args, **kwargs)
            self._held[id(same)] = same, entry
            return same
        self._distrust([args, kwargs])
        return function(*args, **kwargs)

    def _read(self, function: Callable[..., Any], tensor: torch.Tensor, *rest: Any) -> Any:
        if function is _Tensor.__format__ and rest == ("",) and tensor.ndim and _is_plain(tensor):
            function, rest = _Tensor.__repr__, ()
        host, limits = self._on_host(tensor)
        if function is _Tensor.__repr__ and _is_plain(tensor):
            if host is None or limits not in (None, transfers.print_limits()):
                host = transfers.shown_part(tensor).cpu()
            return transfers.text_of(tensor, host)
        if host is None or limits is not None:
            return function(tensor, *rest)
        if function is _Tensor.cpu:  # with the strides that it would have had
            return torch.empty_like(tensor, device="cpu").copy_(host)
        return function(host, *rest)

    def _entry_of(self, tensor: object) -> Entry | None:
        """Return a tensor's entry, if the entry's values are still the tensor's."""
        held = self._held.get(id(tensor))
        return None if held is None or held[1].may_have_changed else held[1]

    def _on_host(self, tensor: object) -> tuple[torch.Tensor | None, tuple[float, int] | None]:
        if (entry := self._entry_of(tensor)) is None:
            return None, None
        if entry.host is None:
            others = dict.fromkeys(item for batch in entry.batches for item in batch)
            batch = [item for item in others if item.host is None and not item.may_have_changed]
            copies = transfers.to_host([item.part_to_send() for item in batch])
            for item, host in zip(batch, copies, strict=True):
                item.host = host
        return entry.host, entry.limits

    def _distrust(self, value: Any) -> None:
        """Mark the operands of a function that may write to them, or make a view."""
        if isinstance(value, (list, tuple, dict)):
            for item in value.values() if isinstance(value, dict) else value:
                self._distrust(item)
        elif (entry := self._entry_of(value)) is not None:
            entry.may_have_changed = True


def _is_plain(tensor: torch.Tensor) -> bool:
    return transfers.can_transfer(tensor) and hardware.is_gpu(tensor.device)
