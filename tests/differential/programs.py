"""Seeded programs that log in many ways, among code that gets in the way.

A `$name` in a template stands for one of the templates of that name.
"""

import random
import re
import textwrap

PRELUDE = """\
import collections, contextvars, dataclasses, functools, json, logging, math, random, threading
import warnings
import numpy as np
import torch
import compile_safe_log

log = logging.getLogger("job")
adapter = logging.LoggerAdapter(log, {"run": 1})
NAMES, PHASE, WARNED = ["ant", "bee", "cat"], "idle", False

class Box:
    scale = 1.0
    def __init__(self):
        self.count, self.total, self.calls, self.warned, self.debug = 0, torch.zeros(3), 0, False, 0
    def __repr__(self):
        return f"Box({self.count}, {self.total})"
    @property
    def old(self):
        log.warning("old")
        return 2
    @property
    @functools.cache
    def loaded(self):
        log.info("loading")
        return 3

@dataclasses.dataclass
class Pair:
    low: object
    high: object

class Said(set):
    def once(self, text):
        if text not in self:
            self.add(text)
            log.warning(text)

class Tagged(torch.Tensor):
    pass

class Own(logging.Logger):
    count = 0
    def warning(self, text, *args):
        self.count += 1
        super().warning(text, *args)
    def error(self, text, *args):
        super().error("! " + str(text), *args, stacklevel=2)
    def clip(self, t):
        self.info("clipping")
        t.clamp_(max=1.5)
    def tap(self, t):
        self.info("saw %s", t)
        return t + 1
    def require(self, ok):
        if not ok:
            self.error("refused")
            raise KeyError("required")

class Prefixed(logging.LoggerAdapter):
    def process(self, msg, kwargs):
        box.count += 1
        return f"<{msg}>", kwargs

box, kept, context, said, subset = Box(), [], {"layer": 0}, set(), Said()
own, prefixed, view = Own("job.own"), Prefixed(log, {}), context.values()
own.parent = log
wide, tagged = torch.ones(1).expand(10**6, 10**6), torch.ones(2).as_subclass(Tagged)
half = np.float64(0.5)
box.stats, tally = {"calls": 0}, collections.defaultdict(int)

history, ids, losses, request = [0.5], ["r"], [torch.ones(())], contextvars.ContextVar("request")
ledger, queue, window, marks = {"first": 0}, [0], collections.deque([0], maxlen=3), {0}

class Meter:
    def __init__(self):
        self.total, self.count, self.mean = 0, 0, 0.0
    def update(self, value, count=1):
        self.total += value * count
        self.count += count
        self.mean = self.total / self.count

meter, table = Meter(), collections.defaultdict(list)

def advance(n):
    "What changes between the steps of a long run."
    global rows, boxes, marked, unbacked
    history.append(n / 2), ids.append(f"r{n}"), losses.append(torch.ones(()) * n), request.set(n)
    rows, boxes = torch.ones(n + 2, 2), torch.ones(n % 4, 2)
    marked, unbacked = torch.ones(2, 4 + 3 * n), torch.ones(n + 2, 2)
    torch._dynamo.mark_dynamic(marked, 1, min=2, max=64)
    torch._dynamo.decorators.mark_unbacked(unbacked, 0)

class Scribe(logging.Handler):
    "It writes to containers that the step writes too, itself and from another thread."
    def emit(self, record):
        ledger["records"] = ledger.get("records", 0) + 1
        queue.append("record"), window.append("record"), marks.add("record")
        thread = threading.Thread(target=ledger.__setitem__, args=(f"thread {len(queue)}", 1))
        thread.start(), thread.join()

noted = logging.Logger("job.own")
noted.parent = log
noted.addHandler(Scribe())

@compile_safe_log.deferred
def flush(items):
    log.info("flushed %s", len(items))
    items.clear()

def stamp(record):
    record.state = PHASE, context["layer"], box.count, len(kept), box.calls, dict(box.stats)
    return True

def say(text, *args):
    log.info(text, *args, stacklevel=2)

@functools.cache
def say_once(text):
    log.warning(text)

@functools.cache
def set_up():
    box.scale = 1.0 if box.debug else 5.0

@functools.cache
def set_up_loudly():
    box.count += 2
    log.info("ready")

@functools.cache
def chosen(number):
    log.info("chose")
    return number

two = functools.partial(chosen, 2)

def once(text):
    if text in said:
        return
    said.add(text)
    log.warning(text)

def check(t):
    if torch.isfinite(t).all():
        return
    log.warning("not finite: %s", t)

@compile_safe_log.deferred
def metric(value):
    log.info("metric %s", [value])

def describe(t):
    return f"<{t.sum().item():.1f}>"

def keep(value):
    kept.append(value)

def record(key, value):
    context[key] = value

def fail():
    raise KeyError("key")

def state():
    counts = box.calls, box.warned, box.stats, tally, vars(state)
    counts += sorted(ledger.items()), queue, window, sorted(map(str, marks)), vars(meter), table
    return repr((box, kept, context, sorted(said), own.count, PHASE, WARNED, counts))
"""

TEMPLATES = {
    "tensor": ["x", "y", "(x + y)", "x[1:]", "y.abs()", "(x > 0).float()"],
    "number": [
        *("$tensor.sum().item()", "float($tensor.max())", "int($tensor.min())"),
        *("round($tensor.sum().item() / 2, 1)", "$tensor.tolist()[0]", "$tensor.shape[0]"),
        *("n", "(n + 1)", "rate", "box.count", "($tensor.max().item() or 7)"),
    ],
    "value": [
        *("$tensor", "$tensor", "$number", "$number", "tag", "items", "x.shape", "y.dtype", "None"),
        *("$tensor.tolist()", "[$tensor, $number]", "dict(a=$tensor, b=$number)", "($number,)"),
        *("$tensor.clone().cpu().numpy()", "NAMES[x.argmax().item()]", "sorted(y.tolist())"),
        *(
            "Pair($tensor.sum().item(), $tensor)",
            "x[x > 0].sum()",
            "collections.OrderedDict(a=$number)",
        ),
    ],
    "text": [
        *("'text'", "tag", "m", "m + '!'", "f'v={$value} {$number:.2f}'"),
        *("f'{$value!r}|{$number:>8}'", "'%s and %.1f' % ($value, $number)"),
        *("'{} {b}'.format($value, b=$number)", "'is ' + str($value) + repr($number)"),
        *("' '.join([str($value), tag])", "json.dumps(dict(value=$number, tag=tag))"),
        *("describe($tensor)", "', '.join(f'{v:.1f}' for v in $tensor.tolist())"),
    ],
    "call": [
        *("log.info($text)", "log.debug($text)", "log.warning('%s %s', tag, $value)"),
        *("log.debug('%s %s', m, $value)", "log.log(25, 'v', extra=dict(value=$value))"),
        *("logging.error($text)", "adapter.info('%s %s', n, $value)", "say($text)"),
        *("say_once('once')", "warnings.warn($text)", "warnings.warn(FutureWarning($text))"),
        *("print(tag, $value)", "metric($value)", "t = $text; log.info(t)", "own.error($text)"),
        "for i, v in enumerate(y.tolist()): log.info('%s %s', i, v)",
    ],
    "line": ["log.info('here')", "log.info('%s', $tensor)", "log.warning('%s', $number)"],
    # Neither PyTorch nor the package has a reason to break the graph at these.
    "update": [
        *("x.add_(1)", "y.mul_(-2)", "y[0] = 3", "y = x - y", "x, y = y, x", "y = x.view(3)"),
        *("items.append(y)", "items.clear()"),
    ],
    "test": [
        *("$tensor.sum() > 1", "not $tensor.min() > 0", "$tensor.max().item() > 3", "x[2]"),
        *("($tensor / x[2]).isinf().any()", "math.isfinite((1 / x).sum().item())"),
        *("torch.equal(x, y)", "torch.allclose(x, y / 2)", "(w := y.sum()) > 0"),
        *("$test and x[0] > 0", "x[2] > 5 or $test", "'-' in f'{x.sum().item()}'"),
    ],
    "step_test": ["n % 2 == 0", "n < 1", "not n % 2", "n > 0 and x[2] > 5"],
    "guard": [
        *("if $test:\n    $call", "if $test:\n    $line\nelse:\n    $line", "check(1 / x)"),
        "if $test:\n    $line\nelif $test:\n    $line",
        "if $test:\n    $line\n    if $test:\n        $line",
        "for k in range(2):\n    if $test:\n        continue\n    $line",
        *("log.info('high' if $test else 'low')", "once('slow')", "once(f'{x.shape[0]} rows')"),
        "if not box.warned:\n    box.warned = True\n    $line",
        "if $test and not WARNED:\n    WARNED = True\n    $line",
        "box.calls += 1\nlog.info('call %d', box.calls)",
        "if $test:\n    box.calls += 1\n    log.info('%d times', box.calls)",
        "box.stats['calls'] += 1\nlog.info('call %d of %s', box.stats['calls'], box.stats)",
        "if not box.stats.get('warned'):\n    box.stats['warned'] = True\n    $line",
        "if $test:\n    tally[tag] += 1\n    log.info(f'{tally[tag]} times')",
        "if not hasattr(state, 'warned'):\n    state.warned = True\n    $line",
        "if x[2] < 3:\n    log.info('%s', y.index_select(0, x[2:].long().abs()))",
        "u = 'fine'\nif $test:\n    u = describe(x)\nlog.info(u)",
    ],
    "branch": [
        *("$guard", "$guard", "$guard", "$guard", "if $step_test:\n    $call"),
        *("if $test:\n    $line\n    $more", "if $step_test:\n    $more\n    $line"),
        "box.calls += 1\nif box.calls % 2:\n    $line",
        "for k in range(2):\n    if $test:\n        $line\n        break\n    $line",
        "if $test:\n    $line\n    return x + y",
        *("y = y + box.calls", "y = y * 2 if box.warned else y", "y = y + len(said)"),
        *("y = y + box.stats['calls']", "y = y + len(tally)", "y = y + hasattr(state, 'warned')"),
    ],
    "more": [
        *("y = y + 1", "x.mul_(2)", "fail()", "torch.rand(1)", "kept.append(1)", "box.count += 1"),
        *("items.append(2)", "m = 'changed'", "box.warned = not box.warned", "return x"),
        *("box.stats['calls'] = x[0]", "tally.clear()"),
    ],
    "helper": [
        *(
            "set_up(); y = y * box.scale",
            "set_up_loudly()",
            "own.clip(y)",
            "y = own.tap(y)",
            "own.require(n < 2)",
        ),
        *("own.warning('w')", "y = y * own.count", "y = y + box.count", "prefixed.info($text)"),
        *("list(map(keep, x.tolist()))", "y = sum(map(lambda t: own.tap(t), [y]))"),
        "log.info('%s', torch.nn.functional.dropout(y)); y = y + torch.rand(3)",
    ],
    "once": [
        *("y = y * box.loaded", "y = y * two()", "y = y * getattr(box, 'old', 1)", "say_once(tag)"),
        *("subset.once('slow')", "list(map(say_once, ['a', 'b']))", "y = y * chosen(3)"),
        *("functools.partial(say_once, 'p')()", "say_once(f'{x.shape[0]}')", "once(tag)"),
    ],
    "state": [
        *("PHASE = 'inside'", "PHASE = 'idle'", "context['layer'] = n", "box.count += 1"),
        *("kept.append(1)", "box.total.add_(x)", "box.total.data.mul_(2)", "box.total = y"),
        *("torch._foreach_add_([box.total], [x])", "other.count = 7", "context['last'] = y"),
        *("log.info('%s', box)", "log.info(f'the {box}')", "log.info('%s', [view, kept])"),
        *("log.info('%s', other)", "metric(box)", "p = Pair(1, [2]); say('%s', p); p.high.clear()"),
    ],
    "argument": [
        *("log.info('%s', wide)", "log.info('%r', tagged)", "log.info('%s', x.expand(2, 3))"),
        *("y = y * half; log.info(json.dumps([half]))", "log.info('%s', x[:1].unique().std())"),
        "y = torch.func.grad(lambda t: log.info('%s', x) or (t * x).sum())(y)",
        "with torch.autocast('cpu'):\n    log.info('%s', (y[None] / 7)[x[:1] > -9] @ y)",
        "try:\n    v = float(tag[3 * (n < 1) :])\nexcept ValueError:\n    v = 0\nsay('%s', v)",
        "try:\n    log.info('%s', 1 / x[2].item())\nexcept ZeroDivisionError:\n    y = y + 1",
        "try:\n    tag.shape\nexcept AttributeError as error:\n    log.info('%s', error)",
    ],
    "obstacle": [
        *("torch._dynamo.graph_break()", "fail()", "kept.append(m)", "y = y + len(m)", "m = $text"),
        *(
            "log.setLevel(10 if log.level != 10 else 20)",
            "kept.append($text)",
            "items.append($number)",
        ),
        *("m = $text; log.error(m); raise KeyError(m)", "v = $number; say(f'{v}'); y = y + v"),
    ],
    "reading": [
        *("history[-1]", "len(ids)", "ids[-2:]", "sum(history) / len(history)", "tag[:4]"),
        *("request.get()", "tag.upper()", "boxes", "boxes.shape", "losses[-1].item()", "n // 2"),
        *("[name for name in ids]", "rows[:3]", "rows.shape[0] // (n + 1)", "12 // (n - 11)"),
        *("marked[0, :10]", "marked.max()", "unbacked[0]", "unbacked.max()", "NAMES[n % 3]"),
        *("', '.join(ids)", "max(history)", "list(range(n))", "{**context, tag: n}"),
    ],
    "rare_test": ["x.isnan().any()", "x[2] > 30", "not x.isfinite().all()", "x[2] == 8"],
    "changing": [
        *["if $rare_test:\n    log.error('%s', $reading)"] * 4,
        *(
            "if $rare_test:\n    log.error('{} {}'.format($reading, $reading))",
            "log.debug('%s', $steady)",
        ),
        *("log.info('%s', $steady)", "log.info('%s', boxes)", "logging.getLogger(tag).debug('x')"),
        "if $rare_test:\n    for row in range(rows.shape[0]):\n        log.error('%s', rows[row])",
        "if $rare_test:\n    for name in ids:\n        log.error('%s', name)",
        "for row in range(rows.shape[0]):\n    log.info('row %d', row)",
        "for k in range(2):\n    log.info('%s', losses[-1])",
        "for k in range(2):\n    log.info('again')\nlog.info('%s', losses[-1])",
        *("y = y + rows.sum()", "y = y + marked.sum()", "y = y + unbacked.sum()"),
    ],
    "steady": ["history[-1]", "len(ids)", "request.get()", "tag[:4]", "sum(history)", "ids[-1]"],
    "shared": [
        *("noted.info('here')", "noted.info('%s', $tensor)", "noted.info('%s', ledger)"),
        *("ledger['step'] = n", "ledger[tag] = 1", "ledger.pop('first', None)", "marks.add(n)"),
        *("queue.append(n)", "queue.append([n])", "window.append(tag)", "marks.discard(0)"),
        *("flush(queue)", "ledger['first'] = ledger.pop('first', 0)", "box.count += 1"),
    ],
    # These are true, or fail, on one step of the three.
    "seldom": [
        *(
            "x[2] == 4",
            "(y[2] / x[2]).isnan()",
            "not (1 / x).isfinite().all()",
            "x.max().item() > 7",
        ),
        *(
            "not math.isfinite((1 / x).sum().item())",
            "x[2] > 7 or x[0] > 9",
            "x[0] > 0 and x[2] > 7",
        ),
    ],
    "act": [
        *(
            "raise FloatingPointError(f'bad {y.tolist()}')",
            "fail()",
            "return y",
            "y = y.clamp(max=1)",
        ),
        *(
            "y = torch.rand(3)",
            "x.mul_(2)",
            "kept.append(y.tolist())",
            "box.count += 1",
            "m = 'bad'",
        ),
        *("box.total.add_(y)", "y = y.nan_to_num() + random.uniform(0, 1)", "import colorsys"),
    ],
    "op": ["y = y + y[(x[2:] * 0.4).long()]", "y = y + torch.multinomial(x[2:], 1)"],
    "failing": [
        *["if $seldom:\n    $call\n    $act"] * 4,
        *("if $seldom:\n    $act\n    $line", "assert not ($seldom), f'bad {x.tolist()}'", "$op"),
        *(
            "if not ($seldom):\n    log.debug('fine')\nelse:\n    log.error('%s', y)\n    $act",
            "$op",
        ),
        "try:\n    $line\n    $op\nexcept (IndexError, RuntimeError):\n    $line\n    $act",
        "for k in range(2):\n    if $seldom:\n        $line\n        break\n    y = y + 1",
    ],
    "around": [
        *("y = torch.nn.functional.dropout(y)", "y = y + random.uniform(0, 1)", "box.count += 1"),
        *("kept.append(n)", "items.append(y)", "y = x - y", "y.mul_(2)", "$call", "$guard"),
        "torch._dynamo.graph_break()",
    ],
    "meter": [
        *("meter.update($number, 2)", "meter.update($tensor.sum().item())", "kept.append($number)"),
        *("kept.append($tensor.detach())", "table[tag].append($number)", "window.append($number)"),
        *("table['all'].append(dict(n=n, v=$number))", "box.count = max(box.count, $number)"),
        *("context['last'] = $number", "context['layer'] += $number", "box.stats = {tag: $number}"),
        *("row = [$number]; kept.append(row); row.append(1)", "marks.add($number)", "kept.clear()"),
        *("if (v := $number) > box.count:\n    box.count = v", "if $test:\n    kept.append(n)"),
        *(
            "return x + y, {'value': $number, 'tag': tag}",
            "row = [$number]; kept.append(row); return row",
        ),
    ],
    "read_back": [
        *("log.info('%s', sum(window) / len(window))", "log.info('%.2f', meter.mean)"),
        *(
            "log.info('%s %s', len(kept), context)",
            "log.info('%s', dict(table))",
            "y = y * meter.mean",
        ),
        *(
            "y = y + len(kept)",
            "y = y + len(table[tag])",
            "y = y + window[-1]",
            "y = y + box.count",
        ),
        *("y = y + len(list(view))", "y = y + vars(meter)['count']", "kept.append(len(kept))"),
    ],
    "quiet": [
        *("keep($number)", "record(f'{tag}.out', y)", "record(tag, n + 1)", "set_up()"),
        *("box.calls += 1", "if $test:\n    y = y + 1", "if $step_test:\n    keep(n)"),
        *("m = f'{tag} {x.shape}'; y = y + len(m)", "if not box.warned:\n    box.warned = True"),
        *("box.stats['calls'] += 1", "tally[tag] += n; keep(tally[tag])"),
    ],
}
_BLOCKS = [
    "def inner(x, y, m):\n    global PHASE, WARNED\n@\n    return y\ny = inner(x, y, 'inner')",
    *("for index in range(2):\n@", "with torch.no_grad():\n@", "if x.dim():\n@"),
]
_HARD_BLOCKS = [
    *("if log.isEnabledFor(10):\n@", "try:\n@\nfinally:\n    log.info('finally')"),
    "try:\n@\nexcept KeyError:\n    log.error('failed %s', x)",
    "try:\n    fail()\nexcept KeyError:\n@",
]
# The statements that each kind of program is drawn from.
KINDS = {
    "smooth": ["$call", "$call", "$update"],
    "guards": ["$guard", "$guard", "$update"],
    "branches": ["$branch", "$branch", "$branch", "$update"],
    "helpers": ["$helper", "$helper", "$line", "$update"],
    "once": ["$once", "$once", "$line"],
    "state": ["$state", "$state", "$state", "$line", "$update"],
    "arguments": ["$argument", "$argument", "$update"],
    "mixed": ["$call", "$update", "$obstacle", "$obstacle", "$state", "$helper", "$branch"],
    "quiet": ["$quiet", "$quiet", "$update"],
    "changing": ["$changing"],
    "meters": ["$meter", "$meter", "$meter", "$read_back", "$read_back", "$line", "$update"],
    "failures": ["$failing", "$failing", "$around"],
    "repairs": [
        *["if $seldom:\n    $call\n    $act"] * 3,
        "$around",
        "x.add_(1)",
        "box.total.add_(x)",
    ],
    "handlers": ["$shared", "$shared", "$shared", "noted.info('here')"],
}
WITHOUT_BREAKS = ("smooth", "guards")
# How many steps a program runs for, if not three. These are enough to reach Dynamo's limit.
STEPS = {"changing": 10}


def statements(kind, seed):
    dice = random.Random(f"{kind} {seed}")

    def expand(template):
        return re.sub(r"\$(\w+)", lambda name: expand(dice.choice(TEMPLATES[name[1]])), template)

    found = [expand(dice.choice(KINDS[kind])) for _ in range(dice.randint(2, 4))]
    if dice.random() < 0.4:
        blocks = _BLOCKS if kind in (*WITHOUT_BREAKS, "quiet") else _BLOCKS + _HARD_BLOCKS
        start = dice.randrange(len(found))
        inside = textwrap.indent("\n".join(found[start : start + 2]), "    ")
        found[start : start + 2] = [dice.choice(blocks).replace("\n@", f"\n{inside}")]
    return found


def source(lines):
    body = ["global PHASE, WARNED", "y, items, m = x * 2, [], 'start'", *lines, "return x + y"]
    return "def step(x, n, rate, tag, other):\n" + textwrap.indent("\n".join(body), "    ")
