"""The questions that the package asks of a device. `stand_in` answers them for the CPU."""

from __future__ import annotations

import torch


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]
