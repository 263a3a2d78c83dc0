"""The counter names exactly the lines where breaks were planted."""

import re

import pytest
import torch
from breaks.planted_programs import PREAMBLE, count, found, load, planted
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

PROGRAMS = {
    "none": """
        def f(x):
            return x.sin() + 1
        """,
    "before the first op": """
        def f(x):
            log.info("start")  # logging break
            return x + 1
        """,
    "no op at all": """
        def f(x):
            log.info("start")  # logging break
            return x
        """,
    "in a loop": """
        def f(x):
            for _ in range(3):
                x = x + 1
                log.info("step")  # logging break
            return x
        """,
    "a branch in a loop": """
        def f(x):
            for _ in range(3):
                x = x + 1
                if x.sum() > 0:  # break
                    x = x * 2
            return x
        """,
    "three calls deep": """
        def inner(x):
            x = x + 1
            log.warning("deep")  # logging break
            return x * 2
        def middle(x):
            return inner(x + 1) * 2
        def outer(x):
            return middle(x + 1) * 2
        def f(x):
            return outer(x + 1) * 2
        """,
    "a branch two calls deep": """
        def inner(x):
            if x.sum() > 0:  # break
                return x + 1
            return x
        def f(x):
            return inner(x + 1) * 2
        """,
    "in a submodule": """
        class Block(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.out = logging.getLogger("planted.block")
            def forward(self, x):
                x = x + 1
                self.out.info("block")  # logging break
                return x * 2
        f = torch.nn.Sequential(Block(), Block(), Block())
        """,
    "logging beside a branch": """
        def f(x):
            x = x + 1
            if x.sum() > 0:  # break
                log.info("positive")  # logging break
                x = x * 2
            graph_break()  # break
            return x + 1
        """,
    "in a try block": """
        def f(x):
            x = x.sin() + 1
            try:
                log.info("trying")  # logging break
            finally:
                x = x + 1
            return x
        """,
    "in a context manager": """
        class Scope:
            def __enter__(self):
                pass
            def __exit__(self, *error):
                pass
        def f(x):
            with Scope():
                x = x + 1
                log.info("inside")  # logging break
            return x * 2
        """,
    "in a comprehension": """
        def noisy(x):
            graph_break()  # break
            return x + 1
        def f(x):
            parts = [noisy(x + n) for n in range(2)]
            return parts[0] + parts[1]
        """,
    "in a checkpoint": """
        def block(x):
            log.info("block")  # logging break
            return x.sin()
        def f(x):
            return torch.utils.checkpoint.checkpoint(block, x + 1, use_reentrant=False)
        import torch.utils.checkpoint
        """,
    "an argument on its own line": """
        def f(x):
            log.info(  # logging break
                f"sum {x.sum().item():.2f}",  # logging break
            )
            return x + 1
        """,
    "an argument computed by a helper": """
        def total(x):
            return x.sum().item()  # logging break
        def f(x):
            log.info("sum %s", total(x))  # logging break
            return x + 1
        """,
    "a message built beforehand": """
        def f(x):
            total = x.sum().item()  # logging break
            parts = [total]
            log.info("sum %s", parts)  # logging break
            return x + 1
        """,
    "a value that is logged and used": """
        def f(x):
            total = x.sum().item()  # break
            log.info("sum %s", total)  # logging break
            return x + total
        """,
    "a logarithm is not a log call": """
        def f(x):
            logits = x + 1
            return torch.log(logits + logits.sum().item())  # break
        """,
    "a logger under any name": """
        def make(out):
            def f(x):
                out.info(  # logging break
                    "sum %s",
                    x.sum().item(),  # logging break
                )
                return x + 1
            return f
        f = make(log)
        """,
    "print and warn": """
        def f(x):
            print("text")  # logging break
            x = x + 1
            warnings.warn("text")  # logging break
            return x * 2
        """,
    "inside the standard library": """
        adapter = logging.LoggerAdapter(log, {})
        def f(x):
            x = x + 1
            adapter.info("adapted")  # logging break
            return x * 2
        """,
    "a tensor makes Dynamo enter the logger": """
        def f(x):
            with torch.no_grad():
                log.warning("sum %s", x.sum())  # logging break
            return x + 1
        """,
    "inside PyTorch's own code": """
        def f(x):
            x = x + 1
            return x * torch.nn.utils.rnn.pack_sequence([x, x[:2]]).data.sum()  # break
        """,
}


@pytest.mark.filterwarnings("ignore:text")
@pytest.mark.parametrize("source", PROGRAMS.values(), ids=PROGRAMS)
def test_the_planted_lines_are_found(source, without_deferral, tmp_path):
    program = load(tmp_path, source)
    assert found(count(program.f)) == planted(program)


def test_nested_graph_breaks_give_the_same_line(native_mode, tmp_path):
    if not hasattr(torch._dynamo.config, "nested_graph_breaks"):
        pytest.skip("this torch cannot resume inside a call")
    program = load(tmp_path, PROGRAMS["a branch two calls deep"])
    with torch._dynamo.config.patch(nested_graph_breaks=True):
        assert found(count(program.f)) == planted(program)


STATEMENTS = (
    ("x = x.cos()",),
    ('log.info("text")  # logging break',),
    ('log.debug("sum %s", x.sum())  # logging break',),
    ("graph_break()  # break",),
    ("if x.sum() > -100:  # break", "    x = x + 1"),
)
blocks = st.recursive(
    st.sampled_from(STATEMENTS),
    lambda inner: st.tuples(
        st.sampled_from(["call", "loop", "no_grad"]), st.lists(inner, min_size=1, max_size=3)
    ),
    max_leaves=5,
)


def write_function(body, functions):
    def lines(block):
        if block in STATEMENTS:
            return list(block)
        kind, inner = block
        if kind == "call":
            return [f"x = {write_function(inner, functions)}(x)"]
        opening = "for _ in range(2):" if kind == "loop" else "with torch.no_grad():"
        return [opening, *(f"    {line}" for part in inner for line in lines(part))]

    statements = [line for block in body for line in lines(block)]
    name = f"f{len(functions)}"
    functions.append("\n    ".join([f"def {name}(x):", *statements, "return x.sin()"]))
    return name


@settings(
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(st.lists(blocks, max_size=3))
@pytest.mark.slow
def test_generated_programs(native_mode, tmp_path, body):
    functions = []
    name = write_function(body, functions)
    program = load(tmp_path, "\n".join(functions))
    torch.compiler.reset()
    report = count(getattr(program, name))

    # Once a frame is left to eager, Dynamo never sees its later lines, so they do not break.
    assert found(report) <= planted(program)
    assert bool(report.breaks) == bool(planted(program))
    abandoned = {item.function for item in report.fallbacks}
    for _, lineno, _ in planted(program) - found(report):
        text = PREAMBLE + "\n".join(functions)
        assert re.findall(r"def (\w+)", "\n".join(text.splitlines()[:lineno]))[-1] in abandoned
