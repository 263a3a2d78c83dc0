"""The functions that compiled code calls. Dynamo must not trace them, or the handlers under them.

Code that PyTorch has saved to disk imports these by name, so the names must stay.
"""

from __future__ import annotations

import torch._dynamo

from compile_safe_log._plan import runner

replay = torch._dynamo.disable(runner.run)
raise_first = torch._dynamo.disable(runner.raise_first)
