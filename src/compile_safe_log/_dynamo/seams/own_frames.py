"""Seam: Dynamo's choice of frames, which must pass over our handlers when eager code calls them."""

from __future__ import annotations

import os
from pathlib import Path
from types import FrameType
from typing import Any

from compile_safe_log._dynamo.internals import names, releases
from compile_safe_log._dynamo.internals.patches import Original, Patches

_FOLDERS = tuple(os.path.join(Path(__file__).parents[2], n, "") for n in ("_ranks", "_recorder"))
_FOLDERS += (os.path.join(Path(__file__).parents[2], "_late.py"),)


def patch(patches: Patches) -> None:
    skip = names.SKIP_WITH_CALLEES
    if releases.HAS_FRAME_STRATEGIES:
        strategy = names.FrameExecStrategy(names.FrameAction.SKIP, names.FrameAction.SKIP)
        skip = names.ConvertFrameReturn(frame_exec_strategy=strategy)

    def choose(original: Original, _: object, frame: FrameType) -> Any:
        return skip if frame.f_code.co_filename.startswith(_FOLDERS) else original()

    patches.wrap(names.CHOOSE_FRAME, choose)
