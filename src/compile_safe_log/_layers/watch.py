"""Count a model's steps, read the numbers of each pass at once, and log them."""

from __future__ import annotations

import collections
import functools
import logging
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from compile_safe_log import _late, _state
from compile_safe_log._deferred import deferred
from compile_safe_log._dynamo import hooks
from compile_safe_log._dynamo.devices import hardware, late
from compile_safe_log._policy.families import LOGGING
from compile_safe_log._policy.modes import choose
from compile_safe_log._settings.mode_rules import current_rules

STEPS_KEPT = 512
_CALLS_KEPT = 256
log = logging.getLogger("compile_safe_log.layers")
log.setLevel(log.level or logging.INFO)
log.addFilter(lambda record: log.hasHandlers() or _show(record))


class Boxed:
    """A layer's name, on which Dynamo puts no guard, even where it has to rebuild a hook."""

    def __init__(self, value: str) -> None:
        self.value = value


class Calls:
    """The steps in which each layer was called, which its gradient hooks look up later.

    One compiled function may call the model twice, and its hooks cannot carry a number that
    changes on the way.
    """

    def __init__(self) -> None:
        self.steps: dict[str, list[int]] = {}


_Taken = tuple[str, int, torch.Tensor]  # a layer, a step, and the four numbers


class Row(NamedTuple):
    """The fields of one record."""

    layer: str
    kind: str
    step: int
    mean: float
    rms: float
    absmax: float
    nonfinite: int


class Watcher:
    """What the hooks of one model report to. A call in a backward pass is a recomputation."""

    def __init__(
        self,
        layers: Sequence[str] = (),
        every: int = 1,
        gradients: bool = False,
        nonfinite: bool = False,
        writer: Any = None,
    ) -> None:
        self.layers, self.gradients, self.is_on = layers, gradients, bool(layers)
        self.prefix = ""  # for the layers' names, where several models are watched
        self.calls = Calls()
        self.history: collections.OrderedDict[int, list[Row]] = collections.OrderedDict()
        self._every, self._nonfinite, self._writer = every, nonfinite, writer
        self._step = 0  # the forward pass that is running, or else the next
        self._is_model_running = False
        self._first_layer: str | None = None  # of this forward pass
        # For each layer, the steps of its calls without autograd, which `checkpoint` may repeat.
        self._without_hook: dict[str, collections.deque[int]] = {}
        self._last_bad_step = self._alarmed_step = -math.inf
        self._outputs: list[_Taken] = []
        self._gradients: list[_Taken] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, ()  # a copy of the model, such as an average of its weights, logs nothing

    def wants_numbers(self) -> bool:
        """Return whether the layer that has just been entered may be looked at."""
        is_due = self._nonfinite or self._step % self._every == 0
        return self.is_on and (is_due or hooks.is_in_backward())

    @deferred
    def begin(self) -> None:
        """Open the forward pass of a call of the model."""
        if not hooks.is_in_backward():
            if self._is_model_running:  # the last call was interrupted, or has led to this one
                self.close_forward()
            self._is_model_running = True

    @deferred
    def end(self) -> None:
        """Close that pass."""
        if self._is_model_running and not hooks.is_in_backward():
            self.close_forward()

    @deferred
    def enter(self, layer: Boxed, calls: Calls, has_hook: bool) -> None:
        """Note the step to which a layer's output belongs, and so its gradient."""
        name = layer.value
        waiting = self._without_hook.setdefault(name, collections.deque(maxlen=_CALLS_KEPT))
        if hooks.is_in_backward():
            calls.steps[name] = [waiting.pop() if waiting else max(0, self._step - 1)]
            return
        # Where the program calls the model's parts, a step ends when its first layer comes again.
        if name == self._first_layer and not self._is_model_running:
            self.close_forward()
        self._first_layer = self._first_layer or name
        (calls.steps.setdefault(name, []) if has_hook else waiting).append(self._step)

    @deferred
    def take_output(self, layer: Boxed, numbers: torch.Tensor) -> None:
        """Keep the numbers of an output until the forward pass ends."""
        if not hooks.is_in_backward():
            self._outputs.append((layer.value, self._step, numbers))

    @deferred
    def take_gradient(self, layer: Boxed, calls: Calls, numbers: torch.Tensor) -> None:
        """Keep the numbers of a gradient until the backward pass ends."""
        if not self._is_model_running:
            self.close_forward()
        # A backward pass that is traced into the graph runs before the calls of its forward pass.
        if (steps := calls.steps.get(layer.value)) is None:
            steps = [self._step]
        elif not self._gradients and hooks.is_in_backward():
            hooks.after_backward(self._close_backward)
        # The gradients come in the opposite order of the calls.
        self._gradients.append((layer.value, steps.pop() if steps[1:] else steps[0], numbers))

    def close_forward(self) -> None:
        """Report on the forward pass that is open, if one is, and count its step."""
        if self._is_model_running or self._first_layer is not None:
            taken, self._outputs, self.calls = self._outputs, [], Calls()
            self._is_model_running, self._first_layer = False, None
            self._step += 1
            self._report("output", taken)
            self._close_backward()  # one that has raised, or was in the graph

    def _close_backward(self) -> None:
        taken, self._gradients, self.calls = self._gradients, [], Calls()
        self._report("gradient", taken)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _report(self, kind: str, taken: Sequence[_Taken]) -> None:
        taken = [item for item in taken if type(item[2]) is torch.Tensor and not item[2].is_meta]
        taken = [item for item in taken if self._nonfinite or item[1] % self._every == 0]
        if not taken or not self.is_on:
            return
        device = taken[0][2].device
        table = torch.stack([numbers.to(device) for *_, numbers in taken])
        write = functools.partial(self._log, kind, [item[:2] for item in taken])
        # W&B puts the numbers into the row that is open, so they cannot come late.
        can_wait = self._writer is None or hasattr(self._writer, "add_scalar")
        if can_wait and hardware.is_gpu(device) and _is_late():
            late.when_arrived(table, write)
        else:
            _late.flush()
            write(table)

    def _log(self, kind: str, places: Sequence[tuple[str, int]], table: torch.Tensor) -> None:
        rows = [
            Row(self.prefix + layer, kind, step, mean, rms, absmax, int(count))
            for (layer, step), (mean, rms, absmax, count) in zip(
                places, table.tolist(), strict=True
            )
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


def _is_late() -> bool:
    return choose(current_rules(), LOGGING, [LOGGING.name], log.name).is_late


def _arguments(row: Row) -> tuple[object, ...]:
    return row.step, row.layer, row.kind, *row[3:]


def _show(record: logging.LogRecord) -> bool:
    """Print a record that no handler would, because the program has not set logging up."""
    print(record.getMessage(), file=sys.stderr)
    return False
