"""The questions that the package asks of a device. `stand_in` answers them for the CPU."""

from __future__ import annotations

from typing import Any

import torch


def is_gpu(device: torch.device) -> bool:
    """Return whether reading a tensor on this device makes the host wait."""
    if device.type in ("cpu", "meta", "cuda"):  # a fake CUDA tensor needs no accelerator
        return device.type == "cuda"
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    return bool(accelerator and accelerator.type == device.type)


def start_copy(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """Begin a copy to pinned memory, and return that with the event that marks its end."""
    host, event = tensor.to("cpu", non_blocking=True), torch.Event(tensor.device)
    event.record(torch.accelerator.current_stream(tensor.device))
    return host, event


def is_capturing() -> bool:
    """Return whether the current stream is being captured into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]
