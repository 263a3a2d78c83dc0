"""The hooks, which reduce each tensor to four numbers, and the watcher that reads those.

The hooks are traced into the graph. They hand their numbers to deferred methods, which only keep
them, so that a whole pass is read from the device at once. Compiled code takes the numbers on
every step: one version of it then serves all steps, and a recomputation too.
"""

from __future__ import annotations

import collections
import logging
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from compile_safe_log import _state
from compile_safe_log._deferred import deferred
from compile_safe_log._dynamo import hooks

STEPS_KEPT = 512
_T = TypeVar("_T")
log = logging.getLogger("compile_safe_log.layers")
log.setLevel(log.level or logging.INFO)
log.addFilter(lambda record: log.hasHandlers() or _show(record))


class Boxed(Generic[_T]):
    """A name or a number on which Dynamo puts no guard, even where it has to rebuild a hook."""

    def __init__(self, value: _T) -> None:
        self.value = value


class Row(NamedTuple):
    """The fields of one record."""

    layer: str
    kind: str
    step: int
    mean: float
    rms: float
    absmax: float
    nonfinite: int


def on_call(watcher: Watcher, *_: object) -> None:
    """Begin a step."""
    watcher.begin()


def on_return(watcher: Watcher, *_: object) -> None:
    """End a step's forward pass."""
    watcher.end()


def on_output(watcher: Watcher, name: Boxed[str], _: object, __: object, output: object) -> None:
    """Take the numbers of a layer's output, and have those of its gradient taken."""
    if not torch.compiler.is_compiling() and not watcher.wants_numbers():
        return
    if (tensor := _first_tensor(output)) is None:
        return
    watcher.take_output(name, _statistics(tensor))
    if watcher.gradients and tensor.requires_grad:
        step = watcher.boxed_step

        def on_gradient(gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                watcher.take_gradient(name, step, _statistics(gradient))

        tensor.register_hook(on_gradient)  # type: ignore[no-untyped-call]


def _first_tensor(output: object) -> torch.Tensor | None:
    if isinstance(output, torch.Tensor):
        is_plain = output.is_floating_point() and output.layout is torch.strided
        return output if is_plain and not output.is_nested else None
    if isinstance(output, (Mapping, tuple, list)):
        for item in output.values() if isinstance(output, Mapping) else output:
            if (found := _first_tensor(item)) is not None:
                return found
    return None


def _statistics(tensor: torch.Tensor) -> torch.Tensor:
    values: Any = tensor.detach()
    if type(values) is not torch.Tensor and hasattr(values, "to_local"):
        values = values.to_local()  # a DTensor, whose whole would need a collective
    values = values.float()
    if values.numel() == 0:
        return torch.zeros(4, dtype=torch.float32, device=values.device)
    nonfinite = (~values.isfinite()).sum(dtype=torch.float32)
    rms = values.square().mean().sqrt()
    return torch.stack([values.mean(), rms, values.abs().max(), nonfinite])


class Watcher:
    """Counts the steps, reads the numbers of each pass, and logs them."""

    def __init__(
        self,
        layers: Sequence[str] = (),
        every: int = 1,
        gradients: bool = False,
        nonfinite: bool = False,
        writer: Any = None,
    ) -> None:
        self.layers, self.gradients, self.is_on = layers, gradients, bool(layers)
        self.step = 0  # the forward pass that is running, or else the next
        self.boxed_step = Boxed(0)
        self.history: collections.OrderedDict[int, list[Row]] = collections.OrderedDict()
        self._every, self._nonfinite, self._writer = every, nonfinite, writer
        self._is_in_forward = False
        self._last_bad_step = self._alarmed_step = -math.inf
        self._outputs: list[tuple[str, int, torch.Tensor]] = []
        self._gradients: dict[int, list[tuple[str, int, torch.Tensor]]] = {}  # by backward pass

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, ()  # a copy of the model, such as an average of its weights, logs nothing

    def wants_numbers(self) -> bool:
        """Return whether this forward pass, or the last if it is being recomputed, is looked at."""
        step = self.step - (not self._is_in_forward)
        return self.is_on and (self._nonfinite or step % self._every == 0)

    @deferred
    def begin(self) -> None:
        """Open the forward pass. Outputs at any other time are those of a recomputation."""
        self._is_in_forward = True

    @deferred
    def take_output(self, layer: Boxed[str], numbers: torch.Tensor) -> None:
        """Keep the numbers of an output until the forward pass ends."""
        if self._is_in_forward:
            self._outputs.append((layer.value, self.step, numbers))

    @deferred
    def end(self) -> None:
        """Close the forward pass, and report on it."""
        if self._is_in_forward and hooks.backward_pass() == -1:
            self._report("output", self._outputs)
            self.step += 1
            self.boxed_step = Boxed(self.step)
        self._is_in_forward, self._outputs = False, []

    @deferred
    def take_gradient(self, layer: Boxed[str], step: Boxed[int], numbers: torch.Tensor) -> None:
        """Keep the numbers of a gradient until the backward pass ends."""
        if (task := hooks.backward_pass()) not in self._gradients:
            self._gradients[task] = []
            hooks.after_backward(lambda: self._report("gradient", self._gradients.pop(task, [])))
        # A hook that a recomputation has set saw the number of the step to come.
        self._gradients[task].append((layer.value, min(step.value, self.step - 1), numbers))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _report(self, kind: str, taken: Sequence[tuple[str, int, torch.Tensor]]) -> None:
        taken = [item for item in taken if self._nonfinite or item[1] % self._every == 0]
        if not taken or not self.is_on:
            return
        device = taken[0][2].device
        table = torch.stack([numbers.to(device) for *_, numbers in taken]).tolist()
        rows = [
            Row(layer, kind, step, mean, rms, absmax, int(count))
            for (layer, step, _), (mean, rms, absmax, count) in zip(taken, table, strict=True)
        ]
        sampled = [row for row in rows if row.step % self._every == 0]
        for row in sampled:
            log.info(f"step %d, %s %s: {_NUMBERS}", *_arguments(row), extra=row._asdict())
        first = next((row for row in rows if row.nonfinite), None) if self._nonfinite else None
        if first is not None and first.step > self._last_bad_step + 1:
            text = f"step %d: %s has the first %s that is not finite: {_NUMBERS}"
            log.warning(text, *_arguments(first), extra=first._asdict())
            self._alarmed_step = first.step
        self._last_bad_step = self._last_bad_step if first is None else first.step
        self._remember([row for row in rows if row.step == self._alarmed_step] or sampled)
        if self._writer is not None and sampled:
            self._write(sampled)

    def _remember(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self.history.setdefault(row.step, []).append(row)
        while len(self.history) > STEPS_KEPT:
            self.history.popitem(last=False)

    def _write(self, rows: Sequence[Row]) -> None:
        scalars = [
            (f"{row.kind}_{name}/{row.layer}", getattr(row, name), row.step)
            for row in rows
            for name in Row._fields[3:]
        ]
        try:
            if hasattr(self._writer, "add_scalar"):
                for scalar in scalars:
                    self._writer.add_scalar(*scalar)
            else:  # they go out with the program's next row, and leave W&B's step alone
                values = {name: value for name, value, _ in scalars}
                self._writer.log({**values, "layers_step": rows[0].step}, commit=False)
        except Exception as error:  # a writer that fails must not end the job
            _state.report_once((id(self), "writer"), f"log_layers could not write: {error!r}")


_NUMBERS = "mean %.3g, rms %.3g, absmax %.3g, %d not finite"


def _arguments(row: Row) -> tuple[object, ...]:
    return row.step, row.layer, row.kind, *row[3:]


def _show(record: logging.LogRecord) -> bool:
    """Print a record that no handler would, because the program has not set logging up."""
    print(record.getMessage(), file=sys.stderr)
    return False
