"""The questions that the package asks of a device. `stand_in` answers them for the CPU."""

from __future__ import annotations

import torch


def is_gpu(device: torch.device) -> bool:
    """Return whether reading a tensor on this device makes the host wait."""
    return device.type == "cuda"


def is_capturing() -> bool:
    """Return whether the current stream is being captured into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]
