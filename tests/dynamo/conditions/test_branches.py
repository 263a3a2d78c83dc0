"""Branches on data: those that only log cost no graph, and the others are told apart."""

import logging
import math
import sys
import textwrap
import warnings

import pytest
import torch
from compile_support import (
    assert_deferred,
    assert_dropped,
    assert_faithful,
    assert_same_results,
    count_traces,
    log,
    needs_torch,
    operations,
    run,
)
from torch.utils.checkpoint import checkpoint

import compile_safe_log

ROWS = [[1.0, 2.0], [math.nan, 1.0], [50.0, 9.0], [0.0, 0.0], [-math.inf, -3.0]]


def batches():
    return [(torch.tensor(row),) for row in ROWS]


def define(body):
    namespace = {"log": log, "torch": torch, "math": math, "warnings": warnings, "kept": []}
    source = f"def step(x):\n{textwrap.indent(body, '    ')}\n    return x + 1"
    exec(compile(source, "generated.py", "exec"), namespace)
    return namespace["step"]


ONLY_LOG = [
    "if x.isnan().any(): log.warning('NaN')",
    "if not x.isfinite().all(): log.warning('%d bad', (~x.isfinite()).sum())",
    "if x.max().item() > 10: log.warning(f'large: {x}')",
    "if 'nan' in f'{x}': log.warning('NaN')",
    "if x[0] > 0 and x[1] > 5 or x[1] < 0: log.info('odd')\nelse: log.info('usual')",
    "if x[0] > 9: log.info('a')\nelif x[0] > 0 and x[1] > 0: log.info('b')\nelse: log.info('c')",
    "if x[0] > 0:\n  log.info('outer')\n  if x[1] > 5: log.info('inner')\n  log.info('after')",
    "if (top := x.max().item()) > 1: log.info('%s', top)",
    "log.info('high' if x.sum() > 3 else f'low {x[1].item()}')",
    "word = 'fine'\nif x.isnan().any(): word = 'broken'\nlog.info(word)",
    "if not math.isfinite(x.sum().item()): log.error('not finite')",
    "if torch.equal(x, x * 2): log.info('zeros')",
    "if not torch.allclose(x, x.abs(), atol=0.1): log.info('negative')",
    "if 0.5 < x.mean().item() < 10: log.info('usual')",
    "if not 0.5 < x.mean() < 10: log.info('unusual')",
    "if 0 in x: log.info('a zero')",
    "if any([t.isnan().any() for t in (x, -x)]): log.info('NaN')",
    pytest.param(
        "if any(t.isnan().any() for t in (x, -x)): log.info('NaN')",
        marks=pytest.mark.skipif(sys.version_info >= (3, 14), reason="it is a loop with a break"),
    ),
    "def reason():\n  return 'NaN' if x.isnan().any() else None\nif why := reason(): log.info(why)",
    "x.sum() > 3 and log.info('large')",
    "for i in range(3):\n  if x[0] > i: continue\n  log.info('turn %d', i)",
    "for i in range(2):\n  x = x * 2\n  if x[0] > 3: log.info('turn %d: %s', i, x)",
    "if x[0] > 0:\n  for i in range(2): log.info('%s', x[i])",
    "if x[0] > 0:\n  with torch.no_grad(): log.info('%s', x.norm())",
    "if x[0] > 0: log.info(' '.join(f'{v:.1f}' for v in x.tolist()))",
    "if x[0] > 0:\n  log.info('early')\n  return x + 1",
    # These fail where their test is false, so they are computed after the graph.
    "if x[1].abs() < 2: log.info('%s', x.index_select(0, x[1:].long()))",
    "if x[1].abs() < 2: log.info('%s', x[x[1].long()])",
    "if (x > 5).any(): log.info('%s', x[x > 5].min())",
    "if x[1] != 0: log.info('%s', (x > 0).long() // x[1].long())",
]


@pytest.mark.parametrize("body", ONLY_LOG)
def test_a_branch_that_only_logs(body):
    step = define(body)
    assert_deferred(step, batches)
    left = operations(assert_dropped(step, batches).graphs[0])
    assert {*left} <= {"add", "mul", "_set_grad_enabled"}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_guards_in_helpers_hooks_and_checkpoints_of_a_training_step(backend):
    def check(name, value):
        if value.isfinite().all():
            return
        warnings.warn(f"{name} has {value.isnan().sum().item()} NaNs", stacklevel=2)

    def program(wrap):
        layer = torch.nn.Tanh()
        layer.register_forward_hook(lambda module, args, y: check("output", y))

        def block(x):
            check("input", x)
            return x * x

        return lambda x: (layer(wrap(block, x, use_reentrant=False)).sum(), x)

    def trainable():
        return [(x.requires_grad_(),) for (x,) in batches()]

    options = {"backend": backend, "after": lambda pair: torch.autograd.grad(*pair)}
    eager = program(lambda function, x, **_: function(x))
    assert_deferred(program(checkpoint), trainable, eager=eager, **options)


def test_a_deferred_print_under_a_test():
    compile_safe_log.install("print=defer")
    assert_deferred(define("if x[0] > 0: print('positive', x)"), batches)


def left_to_pytorch(body):
    """A step whose graph writes to an input, so that it cannot run ahead of a test either."""
    step, cache = define(body), torch.zeros(1)
    return lambda x: (cache.add_(1), step(x))[1]


@pytest.mark.parametrize(
    ("more", "why"),
    [
        ("x = x.nan_to_num()", "generated.py:4 it sets `x`"),
        ("x.nan_to_num_()", "generated.py:4 it calls nan_to_num_"),
        ("raise ValueError('bad')", "generated.py:2 it raises"),
        ("torch.rand(1)", "generated.py:4 it calls rand"),
        ("kept.insert(0, 1)", "generated.py:4 it changes an object"),
        ("return x * 2", "generated.py:"),
        ("print('bad')", "print is left native"),
    ],
)
def test_a_branch_that_does_more_is_left_with_the_line_that_does(more, why):
    body = f"if x.isnan().any():\n  log.warning('NaN')\n  {more}\nx = x + torch.rand(2)"
    step = left_to_pytorch(body)
    assert len(assert_faithful(step, batches, why=why).graphs) > 1
    if torch.__version__ >= "2.9":
        assert len(assert_faithful(define(body), batches).graphs) == 1
    compile_safe_log.install("drop")
    assert_same_results(run(step, batches, backend="eager"), run(step, batches))


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("while x[0].abs().clamp(max=9) > 1:\n  x = x.clamp(-9, 9) / 2\n  log.info('on')", "loop"),
        ("if x[0] > 1:\n  log.info('again')\n  step(x / 8)", "own function"),
        ("if x[0] > 99: log.info('%s', x[5])", "cannot trace"),
        ("if x[0] > 99: log.info('%s', x[:0].max())", "may fail"),
        ("if x[0] > 99: log.info('%s', 1 - (x > 0))", "may fail"),
        ("if x[0] > 99: log.info('%s', x[:1].std())", "may fail"),
    ],
)
def test_a_branch_without_an_end_or_with_a_body_that_cannot_run(body, why):
    assert_faithful(left_to_pytorch(body), batches, why=why)


def test_a_branch_that_moves_an_iterator_on_is_left():
    body = "turns = iter(range(5))\nif x[0] > 0: log.info('%d', next(turns))\nx = x + next(turns)"
    assert_faithful(left_to_pytorch(body), batches, why="changes an object")


def test_fullgraph_names_the_line_that_does_more():
    with pytest.raises(Exception, match=r"at generated.py:4 it sets `x`"):
        step = left_to_pytorch("if x[0] > 0:\n  log.info('a')\n  x = x * 2")
        run(step, backend="eager", fullgraph=True)


def test_a_disabled_level_removes_the_test_until_it_is_enabled():
    step = define("if x.isnan().any(): log.debug('NaN')")

    def calls():
        for level in (logging.INFO, logging.DEBUG):
            log.setLevel(level)
            yield (torch.tensor([math.nan]),)

    off, on = assert_deferred(step, calls, graphs=2).graphs
    assert (operations(off), operations(on)) == (["add"], ["isnan", "any", "add"])


@pytest.mark.parametrize(("logged", "copies"), [("'NaN'", 0), ("x.max().item()", 0), ("x", 1)])
def test_a_guard_copies_only_what_its_body_uses(logged, copies):
    got = assert_deferred(define(f"if x.isnan().any(): log.info('%s', {logged})"), batches)
    assert operations(got.graphs[0]).count("clone") == copies


def test_a_hundred_guards_take_one_trace():
    step = define("for i in range(100):\n  if x[0] > i: log.info('%d', i)")
    assert count_traces(lambda: run(step, backend="eager")) == 1


@needs_torch("2.9")
def test_lines_that_are_hidden_from_the_compiler():
    def is_compiling():
        return torch.compiler.is_compiling()

    def step(x):
        if not is_compiling():
            log.warning("slow kernel")
        return x + 1

    def chooses_a_kernel(x):
        if not torch.compiler.is_compiling():
            log.warning("slow kernel")
            x = x * 100
        return x + 1

    assert run(step, backend="eager").messages == ["", ""]
    compile_safe_log.install("hidden=defer")
    assert_deferred(step)
    got = run(chooses_a_kernel, lambda: [(torch.ones(1),)], backend="eager", fullgraph=True)
    assert (got.messages, got.results[0].item()) == ([""], 2)


def test_a_hidden_line_may_look_its_text_up_in_a_table():
    packages = {"conv": "causal-conv1d"}

    def step(x):
        if not torch.compiler.is_compiling():
            log.warning(f"install {packages.get('conv', 'it')}" + "!" * len([*packages]))
        return x + 1

    compile_safe_log.install("hidden=defer")
    assert_deferred(step)
