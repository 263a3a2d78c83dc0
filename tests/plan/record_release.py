"""Record the plan that the installed release writes, as a fixture for later releases.

python tests/plan/record_release.py > tests/plan/released/NAME.json
"""

import json
import logging
import sys
import types

import torch

import compile_safe_log  # noqa: F401
from compile_safe_log._dynamo import entry

SOURCE = """
def step(x, box, items):
    log.warning(f"total {x.sum().item():.1f} of %s", {"x": x})
    if CHANGES:
        box.phase = "inside"
        items.append(1)
        box.calls += 1
        log.warning("call %d: %s %s", box.calls, box, items)
        box.phase = "after"
        items.append(2)
    return x + 1
"""


class Box:
    def __init__(self):
        self.phase, self.calls = "before", 0

    def __str__(self):
        return self.phase


def main():
    job = sys.modules["job"] = types.ModuleType("job")
    job.log, job.CHANGES = logging.getLogger("job"), "--no-changes" not in sys.argv
    exec(compile(SOURCE, "job.py", "exec"), vars(job))
    named = {"log": job.log, "box": Box(), "items": [0]}

    def describe(value):
        name = next((name for name, known in named.items() if known is value), None)
        return name or (value.tolist() if isinstance(value, torch.Tensor) else {"value": value})

    def record(plan, values, *_):
        inputs = [describe(value) for value in values]
        print(json.dumps({"inputs": inputs, "changes": job.CHANGES, "plan": plan}, indent=1))

    entry.prepare, entry.replay = (
        torch.compiler.disable(lambda *_: None),
        torch.compiler.disable(record),
    )
    compiled = torch.compile(job.step, backend="eager", fullgraph=True)
    compiled(torch.tensor([1.0, 2.0]), named["box"], named["items"])


if __name__ == "__main__":
    main()
