"""Values that are computed only to be logged."""

import collections
import dataclasses
import json
import math
import os
import pprint
import re
import time

import numpy as np
import pytest
import torch
from compile_support import (
    assert_deferred,
    assert_dropped,
    assert_faithful,
    log,
    needs_torch,
    operations,
    run,
)

import compile_safe_log


@dataclasses.dataclass
class Options:
    rate: float = 0.5
    name: str = "run"


OPTIONS = Options()

MESSAGES = [
    'f"{x} {x!r} {x!s:>40} {x!a} {x=} {x.sum():{8}.{2}f}"',
    '"%s %5.1f" % (x, x.sum())',
    '"%s" % x.sum()',
    '"%(top)s" % {"top": x.max().item()}',
    '"{0} {low:.1f} {0}".format(x, low=x.min())',
    '"x is " + str(x) + repr(x.sum()) + format(x.sum(), "e") + "!" * 2',
    '", ".join(str(v) for v in x)',
    '", ".join([f"{v:.1f}" for v in x.tolist()])',
    '", ".join(f"{k}={v.item():.2f}" for k, v in {"a": x.min(), "b": x.max()}.items())',
    '"x".join(map(str, x.tolist()))',
    '" ".join(["sum", str(x.sum().item())]).upper().center(30, "-")',
    'json.dumps({"loss": x.mean().item(), "all": x.tolist(), "n": 3}, sort_keys=True)',
    'pprint.pformat({"x": x.tolist()})',
    "(float(x.sum()), int(x.max()), bool(x.min() > 0), (x + 1).detach().cpu().numpy())",
    "x.cpu().numpy().round(1).tolist()",
    "(round(100 * x.mean().item(), 1), -x[0].item() / x[1].item(), 2 ** x[1].item() - 1)",
    "(math.exp(x.mean().item()), math.sqrt(x.abs().sum()), abs(x.min().item()))",
    "(x.tolist()[1], x.tolist()[1:], max(x.tolist()), len(x.tolist()), x.sum().item() > 6)",
    'dict(zip("abc", x.tolist()))',
    "dict(low=x.min().item())",
    "(sum(v.item() ** 2 for v in x) ** 0.5, max([x[0].item(), 2]), np.mean(x.tolist()))",
    "(not x.any().item(), 4.0 in x.tolist(), [*x.tolist(), 1], pow(x.sum().item(), 2))",
    "(x[x > 0].mean().item(), x[x > 1], x.nonzero().shape, x.unique().tolist())",
    '"{a}".format_map({"a": x.sum().item()}).startswith("7")',
    "[round(v, 1) for v in x.tolist()]",
    "(NAMES[x.argmax().item()], LABELS[int(x.argmin())])",
    pytest.param("LABELS.get(x.argmax().item(), '?')", marks=needs_torch("2.9")),
    "[f'{v:.1f}' for v in reversed(sorted(x.tolist()))]",
    "(f'{x.sum().item()}'.split('.'), [n + str(v) for n, v in zip(NAMES, x.tolist()[1:])])",
    "(torch.bincount(x.abs().long()).tolist(), x.masked_select(x > 0).median())",
    "(x.min().item() or 'zero', x.max().item() is None, type(x.sum().item()).__name__)",
    "(int(x.max()) & 6, int(x.max()) << 2, ~int(x.min()))",
    "(collections.OrderedDict(a=x.min().item()), Options(x.max().item()))",
    'f"{os.getpid()} {x.sum().item()}"',
    'f"{[x.min().item(), {1: x.max()}]}"',
    'f"{OPTIONS} {OPTIONS.rate:.0%} {OPTIONS.name.upper()}"',
    'f"{x.sum().item()}" if x.dim() else "none"',
    'f"{x.sum().item()}" + ("!" if x.dim() else "")',
]


def define(body, parameters="x"):
    namespace = {"log": log, "torch": torch, "json": json, "math": math, "pprint": pprint}
    namespace |= {
        "OPTIONS": OPTIONS,
        "Options": Options,
        "np": np,
        "collections": collections,
        "os": os,
    }
    namespace |= {"NAMES": ["ant", "bee", "cat"], "LABELS": {0: "ant", 1: "bee", 2: "cat"}}
    lines = "".join(f"    {line}\n" for line in body)
    exec(compile(f"def step({parameters}):\n{lines}", "generated.py", "exec"), namespace)
    return namespace["step"]


@pytest.mark.parametrize("message", MESSAGES)
def test_as_an_argument(message):
    step = define([f"log.info('%s', [{message}])", "x.mul_(2)", "return x + 1"])
    assert_deferred(step)
    assert operations(assert_dropped(step).graphs[0]) == ["mul_", "add"]


@pytest.mark.parametrize("message", MESSAGES)
def test_built_on_an_earlier_line(message):
    assert_deferred(define([f"m = {message}", "x.mul_(2)", "log.info('%s', [m])", "return x + 1"]))


@pytest.mark.parametrize(
    "body",
    [
        ["m = 'loss'", "m += f' {x.sum().item()}'", "m += '!'", "log.info(m)"],
        ["parts = []", "for v in x: parts.append(f'{v:.1f}')", "log.info(' '.join(parts))"],
        ["d = {}", "d['low'] = x.min().item()", "d['n'] = 3", "log.info('%s', [d])"],
        ["d = {'a': x.min().item()}", "for k, v in d.items(): log.info('%s %s', k, v)"],
        ["low, high = x.min().item(), x.max().item()", "log.info('%s', high - low)"],
        pytest.param(
            [
                "v, n = x.unique(return_counts=True)",
                "log.info(f'{dict(zip(v.tolist(), n.tolist()))}')",
            ],
            marks=needs_torch("2.9"),
        ),
        ["whole, part = f'{x.sum().item():.1f}'.split('.')", "log.info(part + whole)"],
        ["a, b, c = x.tolist()", "log.info(f'{a} {c}')"],
        ["v = x.sum().item()", "log.info(v)", "log.warning(f'{v:.1f} again')"],
        ["def text(t): return f'{t.sum().item():.2f}'", "log.info(text(x))"],
        ["def text(t): return f'{t.sum().item():.2f}'", "m = text(x)", "log.info(m)"],
        pytest.param(
            ["def say(m): log.info('[0] ' + m)", "say(f'{x.sum().item()}')"],
            marks=needs_torch("2.9"),
        ),
        ["def say(*a, **k): log.info(*a, **k)", "say('%s', x.sum().item(), extra={'a': f'{x}'})"],
        ["m = f'{x.sum().item()}'", "if log.isEnabledFor(10): log.debug(m)", "log.info('end')"],
        ["v = x.sum().item()", "def say(): log.info('%s', v)", "say()"],
        ["v = x.sum().item()", "log.info(' '.join(f'{v * n}' for n in range(2)))"],
        ["v = x.sum().item()", "log.info('%s', [w / v for w in x.tolist()])"],
        ["log.info('total', extra={'total': x.sum().item()})"],
        ["d = {'a': 1.0}", "d['a'] += x.min().item()", "log.info('%s', [d])"],
        ["d = {'a': x.min().item()}", "log.info('%s %s', d.get('a', 0), d.get('b', 0))"],
        ["for i, v in enumerate(x.tolist(), 1): log.info('%d %s', i, v)"],
        ["log.info(' '.join(f'{k}={v:.1f}' for k, v in zip('abc', x.tolist())))"],
        ["log.error('%r', ValueError(f'{x.sum().item()} {x.shape}'))"],
    ],
)
def test_statements_that_build_a_message(body):
    step = define([*body, "x.mul_(2)", "return x + 1"])
    assert_deferred(step)
    assert_dropped(step)


@pytest.mark.parametrize(
    "body",
    [
        ["log.info('%d %g %s', n, rate, tag)"],
        ["log.info(f'{n:05d} {rate:.1e} {tag!r} {n + 1}/{n * 2}')"],
        ["log.info('%d %s' % (n, tag) + ' ' + tag.upper() + '{}'.format(rate))"],
        ["log.info('%s %s %s', n + 1, round(rate, 2), str(n))"],
        ["following = n + 1", "log.info('%d', following)"],
        ["log.info('step', extra={'n': n, 'tag': tag})"],
        ["log.info(json.dumps({'n': n, 'rate': rate, 'tag': tag}))"],
        ["def say(*a): log.info(*a)", "say('%d %s', n, tag)"],
        ["log.info(tag)"],
        ["log.info('step', extra=dict(n=n, tag=tag))"],
        pytest.param(["def say(): log.info(tag)", "say()"], marks=needs_torch("2.13")),
        pytest.param(
            ["def say(x): log.log(25, tag, extra={'x': x.numpy()})", "say(x)"],
            marks=needs_torch("2.13"),
        ),
        pytest.param(
            ["log.info(' '.join(f'{tag}{i}' for i in (1, 2)))"], marks=needs_torch("2.13")
        ),
    ],
)
def test_scalars_that_are_only_logged_never_recompile(body):
    def calls():
        return [(torch.ones(2), n, 1 / (n + 1), f"shard{n}") for n in range(12)]

    step = define([*body, "return x + 1"], "x, n, rate, tag")
    assert_deferred(step, calls)
    assert_dropped(step, calls)


STEP = 0


@needs_torch("2.9")
def test_attributes_and_globals_that_are_only_logged_never_recompile():
    class Model(torch.nn.Module):
        def forward(self, x):
            log.info(f"{self.step} {self.state['rate']} {STEP} {OPTIONS.name}")
            return x + 1

    model = Model()

    def calls():
        global STEP
        for STEP in range(12):
            model.step, model.state = STEP, {"rate": STEP / 2}
            yield (torch.ones(2),)

    assert_deferred(lambda x: model(x), calls)


@pytest.mark.parametrize(
    "message",
    [
        "x.shape",
        "f'{x.shape} {x.size(0):>4} {tuple(x.shape)} {list(x.shape)} {x.numel():,} {len(x)}'",
        "'%d by %d' % x.shape",
        "str(x.shape[0]) + ' rows'",
        "'x'.join(map(str, x.shape))",
        "'x'.join(str(n) for n in x.shape)",
        "(x.shape[0] * 2, x.shape[0] / 4, x.shape[0] > 5, x.tolist())",
    ],
)
def test_sizes_are_not_specialised(message):
    def calls():
        return [(torch.ones(rows, 2),) for rows in range(3, 15)]

    step = define([f"log.info('%s', [{message}])", "return x + 1"])
    assert_deferred(step, calls, dynamic=True, backend="aot_eager")
    assert_dropped(step, calls, dynamic=True)


@pytest.mark.parametrize(
    "body",
    [
        ["v = x.sum().item()", "log.info(v)", "return x * 2 if v > 6 else x"],
        ["v = x.sum().item()", "log.info(v)", "return x * v"],
        ["v = f'{x}'", "log.info(v)", "return x + 1, v"],
        ["v = '{}'.format(x)", "log.info('text')", "x.mul_(2)", "return x + 1, v"],
        ["v = x.numpy()", "x.mul_(2)", "log.info('%s', v)", "return x + 1"],
        ["v = x.tolist()", "v.append(1)", "log.info(v)", "return x + 1"],
        ["v = x.tolist()", "w = v", "v += [1]", "log.info(w)", "return x + 1"],
        ["v = x.tolist()", "v[0] = 7", "log.info(v)", "return x + 1"],
        ["def use(v): x.add_(v); log.info(v)", "use(x.sum().item())", "return x + 1"],
        ["log.info('big' if x.sum().item() > 6 else 'small')", "return x + 1"],
        ["v = x.sum().item()", "torch._dynamo.graph_break()", "log.info(v)", "return x + 1"],
        ["log.info('%s', x[int(x.argmax())])", "return x + 1"],
        ["e = KeyError(f'{x.sum().item()}')", "log.info('%r', e)", "return x + len(e.args[0])"],
        ["m = f'{x}'", "log.info(m)", "try: raise KeyError(m)", "except KeyError: return x + 1"],
        ["log.info('%s', (kept := x.sum().item()))", "return x + kept"],
    ],
)
def test_values_that_the_program_uses_too(body):
    assert_faithful(define(body))


def test_text_that_is_logged_and_returned_after_its_tensor_has_changed():
    assert_deferred(define(["v = f'{x}'", "x.mul_(2)", "log.info(v)", "return x + 1, v"]))


def test_a_value_that_the_program_stores():
    losses = []

    def keep(value):
        log.info("%s", value)
        losses.append(value)

    def step(x):
        keep(x.sum().item())
        return x + 1

    assert_faithful(step, reset=losses.clear, after=lambda y: (y, list(losses)))


@pytest.mark.parametrize("message", ["x.item()", "f'{x:.2f}'", "'%d %d' % (x.sum(),)"])
def test_a_message_that_cannot_be_built_raises_as_in_eager_code(message):
    step = define(["log.info('before')", f"log.info({message})", "x.add_(1)", "return x"])
    with pytest.raises((RuntimeError, TypeError)) as eager:
        step(torch.ones(3))
    x = torch.ones(3)
    with pytest.raises((RuntimeError, TypeError), match=re.escape(str(eager.value)[-20:])):
        torch.compile(step, backend="eager")(x)
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize("gauge", [time.perf_counter, torch.cuda.max_memory_allocated])
def test_a_clock_or_a_memory_figure_is_free_unless_its_call_is_made(gauge):
    def program(method):
        def step(x):
            start = gauge()
            y = x + 1
            method("%.0f", gauge() - start)
            log.info("done")
            return y

        return step

    assert_deferred(program(log.debug))
    assert_dropped(program(log.info))
    got = run(program(log.info), backend="eager")
    assert "Measure around the compiled call." in [decision.advice for decision in got.decisions]


def test_a_format_that_fails_under_try_is_caught_in_its_place():
    step = define(["try: log.info(f'{x:.2f}')", "except TypeError: return x - 1", "return x + 1"])
    assert_faithful(step, why="formatting its message")


def test_the_graph_holds_no_synchronisation():
    step = define(["log.info(f'{x.sum().item()} {x.tolist()} {float(x[0])}')", "return x + 1"])
    graph = run(step, backend="eager", fullgraph=True).graphs[0]
    assert set(operations(graph)) == {"sum", "getitem", "clone", "add"}


@pytest.mark.parametrize(
    "body",
    [
        ["names = []", "names.append(f'{tag}.{n}')", "return x + len(names)"],
        ["def ignore(v): pass", "ignore(f'{tag} {n}')", "ignore(x.sum().item())", "return x + 1"],
        ["torch._assert(n >= 0, f'{tag} is {n}')", "return torch.log(x + n * 2)"],
        ["return x * x.sum().item(), f'{tag}'"],
    ],
)
def test_code_that_never_logs_compiles_as_without_the_package(body):
    def calls():
        return [(torch.ones(2), n, f"shard{n}") for n in range(4)]

    step = define(body, "x, n, tag")
    ours = run(step, calls, backend="eager")
    compile_safe_log.uninstall()
    stock = run(step, calls, backend="eager")
    assert [graph.code for graph in ours.graphs] == [graph.code for graph in stock.graphs]


def test_many_wrong_guesses_do_not_exhaust_dynamo():
    lines = [f"log.info('%s %s', x[n - {index} + {index}], x.sum().item())" for index in range(120)]
    assert_deferred(define([*lines, "return x + 1"], "x, n"), lambda: [(torch.ones(2), 1)])
