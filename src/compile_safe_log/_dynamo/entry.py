"""The functions that compiled code calls. Dynamo must not trace them, or the handlers under them.

Code that PyTorch has saved to disk imports these by name, so the names must stay.
"""

from __future__ import annotations

import torch

from compile_safe_log._plan import runner

replay = torch.compiler.disable(runner.run)  # type: ignore[no-untyped-call]
raise_first = torch.compiler.disable(runner.finish)  # type: ignore[no-untyped-call]
