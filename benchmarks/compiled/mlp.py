"""A 12-block MLP, written out as a source file for each kind of log line and each form."""

import importlib.util
import sys
from pathlib import Path
from typing import NamedTuple

from compiled.contenders import BY_HAND, CUSTOM_OP, DELETED, LEAF_FUNCTION, PRINT_OP, UNCHANGED


class Line(NamedTuple):
    statement: str
    """The log line, with VALUE where the tensor goes."""
    value: str | None = "x.mean()"
    is_enabled: bool = True
    """False if it is known to be silent without looking at a tensor."""
    setup: str = ""
    rule: str = ""
    """What the package needs to be told, if the line is not logging."""
    printed: str = ""
    """The arguments with which PyTorch's print op shows the same, if it can."""


SIZES = ("small", 64, 8), ("large", 512, 256)
"""Each with its width and its batch."""
LINES = {
    "constant": Line('log.info("block done")', None, printed='"block done"'),
    "disabled": Line('log.debug("mean %.4f", VALUE)', is_enabled=False),
    "tensor": Line('log.info("mean %.4f", VALUE)', printed='"mean {:.4f}", x.mean()'),
    "item": Line('log.info(f"mean {VALUE.item():.4f}")', printed='"mean {:.4f}", x.mean()'),
    "guard": Line('if not VALUE: log.warning("bad values")', "torch.isfinite(x).all()"),
    "raise": Line(
        'if not VALUE: log.error("bad values"); raise FloatingPointError', "torch.isfinite(x).all()"
    ),
    "interval": Line(
        'if clock.step % 100 == 0: log.info(f"mean {VALUE.item():.4f}")', is_enabled=False
    ),
    "meter": Line(
        "meter.update(VALUE.item(), 8)",
        setup="class Meter:\n"
        "    total, count, mean = 0.0, 0, 0.0\n"
        "    def update(self, value, count):\n"
        "        self.total += value * count\n"
        "        self.count += count\n"
        "        self.mean = self.total / self.count\n"
        "meter = Meter()",
        rule="meters=defer",
    ),
    "writer": Line(
        'writer.add_scalar("mean", VALUE, clock.step)',
        setup="from torch.utils.tensorboard import SummaryWriter\n"
        'writer = SummaryWriter(__file__ + ".events", max_queue=10**6)',
    ),
}

_SOURCE = """\
import logging
import types

import torch
from torch import nn

log = logging.getLogger("mlp")
clock = types.SimpleNamespace(step=1)
{setup}
{definitions}

class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        x = x + self.linear(x).tanh()
        {block_end}


class MLP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(12))

    def forward(self, x):
        {model_start}
        for block in self.blocks:
            {block_call}
        {model_end}


def step(model, x):
    clock.step = clock.step % 99 + 1  # an interval of 100 stays silent
    {step}
"""

_SILENT = {
    "setup": "",
    "definitions": "",
    "block_end": "return x",
    "model_start": "pass",
    "block_call": "x = block(x)",
    "model_end": "return x",
    "step": "return model(x)",
}

# Without a declared effect, the compiler would delete an op that returns nothing.
_OP = """
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

@torch.library.custom_op("benchmark::log_line", mutates_args=())
def log_line({parameters}) -> None:
    {statement}

log_line.register_fake(lambda *arguments: None)
_register_effectful_op(torch.ops.benchmark.log_line.default, _EffectType.ORDERED)
"""


_LEAF = """
from torch._dynamo.decorators import leaf_function

@leaf_function
def log_line({parameters}) -> None:
    {statement}

log_line.register_fake(lambda *arguments: None)
"""
_WRAPPERS = {CUSTOM_OP: _OP, LEAF_FUNCTION: _LEAF}


def with_a_line_per_block(line: Line, form: str) -> str:
    now, later = (line.statement.replace("VALUE", str(text)) for text in (line.value, "value"))
    parts = {
        DELETED: {},
        UNCHANGED: {"block_end": f"{now}\n        return x"},
        PRINT_OP: {"block_end": f"torch._higher_order_ops.print({line.printed}); return x"},
        CUSTOM_OP: {
            "definitions": _WRAPPERS.get(form, _OP).format(
                parameters="value: torch.Tensor" if line.value else "", statement=later
            ),
            "block_end": f"log_line({line.value or ''}); return x",
        },
        BY_HAND: {
            "block_end": f"return x, {line.value}",
            "model_start": "values = []",
            "block_call": "x, value = block(x); values.append(value)",
            "model_end": "return x, values",
            "step": "x, values = model(x)\n    for value in values:\n"
            f"        {later}\n    return x",
        },
    }[CUSTOM_OP if form in _WRAPPERS else form]
    return _SOURCE.format(**_SILENT | parts | {"setup": line.setup})


def with_many_calls(calls: int, form: str) -> str:
    """The graph's own work stays the same, so that any growth is the cost of the calls."""
    statement = 'log.info("call %d: mean %.4f", index, value)'
    loop = f"for index in range({calls}):"
    parts = {
        DELETED: {},
        UNCHANGED: {"model_end": f"value = x.mean()\n        {loop} {statement}\n        return x"},
        CUSTOM_OP: {
            "definitions": _WRAPPERS.get(form, _OP).format(
                parameters="index: int, value: torch.Tensor", statement=statement
            ),
            "model_end": f"value = x.mean()\n        {loop} log_line(index, value)\n"
            "        return x",
        },
        BY_HAND: {
            "model_end": "return x, x.mean()",
            "step": f"x, value = model(x)\n    {loop} {statement}\n    return x",
        },
    }[CUSTOM_OP if form in _WRAPPERS else form]
    return _SOURCE.format(**_SILENT | parts)


def load(source: str, folder: Path, name: str = "generated_mlp"):
    path = folder / f"{name}.py"
    path.write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
