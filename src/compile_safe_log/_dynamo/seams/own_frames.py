"""Seam: Dynamo's choice of frames, which must pass over our handlers when eager code calls them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch._dynamo import types
from torch._dynamo.convert_frame import CatchErrorsWrapper

from compile_safe_log._dynamo.internals.patches import Patches

_PACKAGE = str(Path(__file__).parents[2])
_FOLDERS = tuple(os.path.join(_PACKAGE, name, "") for name in ("_ranks", "_recorder"))


def patch(patches: Patches) -> None:
    skip = _skip_frame_and_callees()

    def choose(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        frame = args[0] if args else kwargs["frame"]
        return skip if frame.f_code.co_filename.startswith(_FOLDERS) else wrapped(*args, **kwargs)

    patches.wrap(CatchErrorsWrapper, "__call__", choose, "self", "frame")


def _skip_frame_and_callees() -> Any:
    if not hasattr(types, "ConvertFrameReturn"):
        return vars(torch._C._dynamo.eval_frame)["skip_code_recursive_flag"]
    strategy = types.FrameExecStrategy(types.FrameAction.SKIP, types.FrameAction.SKIP)
    return types.ConvertFrameReturn(frame_exec_strategy=strategy)
