"""A Hypothesis strategy for programs that log in many ways, among code that gets in the way."""

from hypothesis import strategies as st

PRELUDE = """\
import functools, json, logging, math, warnings
import torch
import compile_safe_log

log = logging.getLogger("job")
adapter = logging.LoggerAdapter(log, {"run": 1})

class Box:
    def __init__(self):
        self.count, self.total = 0, torch.zeros(3)
    def __repr__(self):
        return f"Box({self.count}, {self.total})"

box, kept = Box(), []

def say(text, *args):
    log.info(text, *args, stacklevel=2)

@functools.cache
def say_once(text):
    log.warning(text)

@compile_safe_log.deferred
def metric(value):
    log.info("metric %s", [value])

def describe(t):
    return f"<{t.sum().item():.1f}>"

def fail():
    raise KeyError("key")
"""

tensors = st.sampled_from(["x", "y", "(x + y)", "x[1:]", "y.abs()", "(x > 0).float()"])


def _filled(templates, *parts):
    return st.builds(lambda template, *values: template.format(*values), templates, *parts)


def _one_of(*templates):
    return st.sampled_from(templates)


numbers = _filled(
    _one_of(
        "{0}.sum().item()",
        "float({0}.max())",
        "int({0}.min())",
        "round({0}.sum().item() / 2, 1)",
        "{0}.tolist()[0]",
        "{0}.shape[0]",
        "n",
        "(n + 1)",
        "rate",
        "box.count",
    ),
    tensors,
)
values = st.one_of(
    tensors,
    numbers,
    _one_of("tag", "items", "x.shape", "y.dtype", "None"),
    _filled(
        _one_of("{0}.tolist()", "[{0}, {1}]", "dict(a={0}, b={1})", "({1},)"), tensors, numbers
    ),
    _filled(_one_of("{0}.clone().cpu().numpy()"), tensors),
)
texts = st.one_of(
    _one_of("'text'", "tag", "m", "m + '!'"),
    _filled(
        _one_of(
            "f'v={{{0}}} {{{1}:.2f}}'",
            "f'{{{0}!r}}|{{{1}:>8}}'",
            "'%s and %.1f' % ({0}, {1})",
            "'{{}} {{b}}'.format({0}, b={1})",
            "'is ' + str({0}) + repr({1})",
            "' '.join([str({0}), tag])",
            "json.dumps(dict(value={1}, tag=tag))",
            "describe({2})",
            "', '.join(f'{{v:.1f}}' for v in {2}.tolist())",
        ),
        values,
        numbers,
        tensors,
    ),
)
log_calls = _filled(
    _one_of(
        "log.info({0})",
        "log.debug({0})",
        "log.warning('%s %s', {0}, {1})",
        "log.debug('%s %s', {0}, {1})",
        "log.log(25, {0}, extra=dict(value={1}))",
        "logging.error({0})",
        "adapter.info('%s %s', {0}, {1})",
        "say({0})",
        "say_once('once')",
        "warnings.warn({0})",
        "warnings.warn(FutureWarning({0}))",
        "print({0}, {1})",
        "metric({1})",
        "m = {0}; log.info(m)",
        "for i, v in enumerate(y.tolist()): log.info('%s %s %s', i, v, {1})",
    ),
    texts,
    values,
)
# Neither plain PyTorch nor the package has a reason to break the graph at these.
updates = _one_of(
    "x.add_(1)",
    "y.mul_(-2)",
    "y[0] = 3",
    "y = x - y",
    "x, y = y, x",
    "y = x.view(3)",
    "items.append(y)",
    "items.clear()",
)
obstacles = st.one_of(
    _one_of(
        "torch._dynamo.graph_break()",
        "box.count += 1",
        "box.total.add_(x)",
        "log.info('%s', box)",
        "log.info(f'the {box}')",
        "log.setLevel(10 if log.level != 10 else 20)",
        "fail()",
        "kept.append(m)",
        "y = y + len(m)",
    ),
    _filled(
        _one_of("m = {0}", "kept.append({0})", "m = {0}; log.error(m); raise KeyError(m)"), texts
    ),
    _filled(
        _one_of(
            "v = {0}; log.info(f'is {{v}}'); y = y + v", "kept.append({0})", "items.append({0})"
        ),
        numbers,
    ),
)
_NESTED = "def inner(x, y, m):\n@\n    return y\ny = inner(x, y, 'inner')"
_BLOCKS = (
    _NESTED,
    "for index in range(2):\n@",
    "with torch.no_grad():\n@",
    "if x.dim():\n@",
    "try:\n@\nfinally:\n    log.info('finally')",
)
_HARD_BLOCKS = (
    "if x.sum() > 0:\n@",
    "if log.isEnabledFor(10):\n@",
    "try:\n@\nexcept KeyError:\n    log.error('failed %s', x)",
    "try:\n    fail()\nexcept KeyError:\n@",
)


def _bodies(statements, blocks):
    def nest(block, body):
        return block.replace("@", _indent(body))

    def sequence(children):
        return st.lists(children, min_size=1, max_size=5).map("\n".join)

    tree = st.recursive(
        statements, lambda inner: st.builds(nest, _one_of(*blocks), sequence(inner)), max_leaves=5
    )
    return sequence(tree)


def _indent(text):
    return "\n".join(f"    {line}" for line in text.splitlines())


def program(body):
    start = "y, items, m = x * 2, [], 'start'"
    return f"def step(x, n, rate, tag):\n{_indent(start)}\n{_indent(body)}\n    return x + y\n"


# The bodies of programs that must compile without a break, and of any programs.
smooth_bodies = _bodies(st.one_of(log_calls, log_calls, updates), _BLOCKS)
rough_bodies = _bodies(st.one_of(log_calls, updates, obstacles), _BLOCKS + _HARD_BLOCKS)
