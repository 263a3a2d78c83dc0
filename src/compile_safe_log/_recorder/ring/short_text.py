"""Turn what is recorded into short text, keeping no reference and never waiting for a device."""

from __future__ import annotations

import logging
import reprlib
import sys
from typing import Any

from compile_safe_log._ranks.interruptions import pass_on_interruption
from compile_safe_log._recorder.ring.layout import TEXT_LIMIT


class _Repr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 3
        self.maxstring = self.maxother = TEXT_LIMIT
        self.maxlist = self.maxtuple = self.maxdict = 16

    def repr_instance(self, x: Any, level: int) -> str:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(x, torch.Tensor):
            return super().repr_instance(x, level)
        # Reading a GPU tensor would hang with the GPU, and reading a DTensor is a collective.
        if type(x) is torch.Tensor and x.device.type == "cpu" and x.ndim == 0:
            return repr(x.item())
        dtype = str(x.dtype).removeprefix("torch.")
        return f"{type(x).__name__}({list(x.shape)}, {dtype}, {x.device})"


_short_repr = _Repr().repr


def _show(value: object) -> str:
    try:
        return repr(value) if type(value) in (int, float, bool) else _short_repr(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def describe_fields(fields: dict[str, object]) -> str:
    return " ".join([f"{key}={_show(value)}" for key, value in fields.items()])


def describe_record(record: logging.LogRecord) -> str:
    try:
        message = record.getMessage()
    except Exception as failure:  # the other handlers report it
        pass_on_interruption(failure)
        message = f"{_show(record.msg)} % {_show(record.args)}"
    if record.exc_info and (error := record.exc_info[1]) is not None:
        message += f"\n{_show(error)}"
    return message
