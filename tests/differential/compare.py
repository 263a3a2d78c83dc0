"""Run generated programs eagerly, with PyTorch alone, and with the package deferring and dropping.

    PYTHONPATH=tests python -m differential.compare 10000 [--first-seed N] [--kinds guards ...]

It uses only the public names, so it runs against any release of the package.
"""

import argparse
import collections
import contextlib
import functools
import gc
import itertools
import logging
import os
import random
import re
import sys
import types
import warnings
from unittest import mock

import torch
from differential.programs import KINDS, PRELUDE, STEPS, WITHOUT_BREAKS, source, statements

import compile_safe_log

_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+$")
_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_numbers = itertools.count()
Seen = collections.namedtuple("Seen", "results events graphs breaks is_at_limit")
# The package backs off when a guard has failed twice.
_EXTRA_COMPILATIONS = 2
# A size that changes costs a second one, unless a break has left the whole frame to eager code.
_OWN_COMPILATIONS = 2


class Witness(logging.Handler):
    def __init__(self):
        super().__init__()
        self.events = []

    def emit(self, record):
        if record.name in ("root", "job", "job.own"):
            extra = {k: str(v) for k, v in vars(record).items() if k not in _STANDARD_FIELDS}
            origin = record.lineno, _RESUMED.sub(r"\1", record.funcName)
            self.events.append(("log", record.getMessage(), record.levelno, origin, extra))

    def show_warning(self, message, category, filename, line, *_):
        if filename == "generated.py":
            self.events.append(("warning", str(message), category.__name__, line))

    def write(self, text):
        self.events.append(("print", text))


def observe(lines, *, is_compiled, steps=3):
    module = types.ModuleType(f"generated{next(_numbers)}")
    sys.modules[module.__name__] = module
    exec(compile(PRELUDE + source(lines), "generated.py", "exec"), vars(module))
    witness, graphs, results = Witness(), [], []

    def backend(graph, _):
        graphs.append([(node.op, str(node.target)) for node in graph.graph.nodes])
        return graph.forward

    if is_compiled:
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
    step = torch.compile(module.step, backend=backend) if is_compiled else module.step
    handlers, logging.root.handlers = logging.root.handlers, [witness]
    logging.root.setLevel(logging.INFO)
    torch.manual_seed(0)
    random.seed(0)
    with warnings.catch_warnings(), contextlib.redirect_stdout(witness):
        warnings.simplefilter("always")
        warnings.showwarning = witness.show_warning
        for n in range(steps):
            module.advance(n)
            if n == 1:  # after compiling, a filter is added and two objects become one
                module.log.addFilter(module.stamp)
            other = module.box if n == 2 else module.Box()
            try:
                result = step(torch.tensor([1.0, -2.0, n * 4.0]), n, n / 4, f"tag{n}", other)
            except Exception as error:
                result = type(error).__name__, str(error)[:200]
            results.append((str(result), module.state()))
            witness.events.append(("end of step",))
    module.log.filters.clear()
    module.log.setLevel(logging.NOTSET)
    logging.root.handlers = handlers
    del sys.modules[module.__name__]
    counters = torch._dynamo.utils.counters
    is_at_limit = any("limit" in reason.partition("\n")[0] for reason in counters["unimplemented"])
    return Seen(results, witness.events, graphs, list(counters["graph_break"]), is_at_limit)


def difference(got, expected, *, is_dropping=False):
    def events(seen):
        # The arguments of a dropped call are not computed, and so do not warn.
        lost = [e for e in seen.events if e[0] == "log" or "degrees of freedom" in str(e)]
        return [event for event in seen.events if not (is_dropping and event in lost)]

    for left, right in itertools.chain(
        zip(got.results, expected.results, strict=True),
        itertools.zip_longest(events(got), events(expected)),
    ):
        if left != right:
            return f"got {left}, expected {right}"
    return None


def without_package(lines, steps):
    compile_safe_log.uninstall()
    try:
        return observe(lines, is_compiled=True, steps=steps)
    finally:
        compile_safe_log.install()


def fault(kind, lines, tally=None):
    """How the package does worse than it should on a program, or None."""
    steps = STEPS.get(kind, 3)
    expected = observe(lines, is_compiled=False, steps=steps)
    alone = functools.cache(lambda: without_package(lines, steps))
    # A handler that is not called writes nothing.
    for mode in ("defer",) if kind == "handlers" else ("defer", "drop"):
        compile_safe_log.uninstall()  # it remembers lines, and every program has the same ones
        compile_safe_log.install(f"{mode},print=defer,{_rule_for(kind, lines)}")
        got = observe(lines, is_compiled=True, steps=steps)
        if torch.__version__ < "2.9" and "Unknown format code" in str(got.results):
            # Dynamo fails on a helper's message, which is its to format. The fallback must hold.
            with mock.patch.dict(os.environ, COMPILE_SAFE_LOG_STRICT="0"):
                got = observe(lines, is_compiled=True, steps=steps)
        if problem := difference(got, expected, is_dropping=mode == "drop"):
            if not difference(alone(), expected):
                return f"{mode}: {problem}"
            if tally is not None:
                tally["PyTorch alone departs from eager code too"] += 1
            return None
        if kind == "quiet":
            return None if got.graphs == alone().graphs else "the graphs differ"
        if got.is_at_limit and not alone().is_at_limit:
            return f"{mode}: it reaches the recompile limit, and PyTorch alone does not"
        calls = re.findall(r"log\.|getLogger\(", source(lines))
        extra = _EXTRA_COMPILATIONS * max(len(lines), len(calls))
        # At its limit, PyTorch alone has compiled as often, though those frames may have no graph.
        is_counted = (
            len(got.graphs) > _OWN_COMPILATIONS + _EXTRA_COMPILATIONS and not alone().is_at_limit
        )
        if is_counted and len(got.graphs) > len(alone().graphs) + extra:
            return f"{mode}: {len(got.graphs)} compilations, against {len(alone().graphs)}"
        # Older releases look at the contents of closures. The last step's objects are the same.
        if kind in WITHOUT_BREAKS and torch.__version__ >= "2.13":
            if got.breaks or not 1 <= len(got.graphs) <= 1 + ("box.c" in source(lines)) * 2:
                return f"{mode}: {len(got.graphs)} graphs, breaks {[b[:80] for b in got.breaks]}"
    return None


def _rule_for(kind, lines):
    """Return the rule that widens the package for this kind, for about half of its programs."""
    return {"failures": "checks=defer", "meters": "meters=defer"}.get(kind, "") * (len(lines) % 2)


def shrink(kind, lines):
    for index in range(len(lines)):
        if fault(kind, shorter := lines[:index] + lines[index + 1 :]):
            return shrink(kind, shorter)
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--only-count", action="store_true", help="do not show the programs")
    args = parser.parse_args()
    os.environ["COMPILE_SAFE_LOG_STRICT"] = "1"
    torch.set_num_threads(1)
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    # A third of the time would go to PyTorch's timing of its guards and to its metrics.
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
    torch._dynamo.utils.get_metrics_context()._on_exit = lambda *_: None
    logging.getLogger("torch._dynamo").setLevel(logging.ERROR)
    gc.freeze()
    tally, faults = collections.Counter(), collections.Counter()
    programs = ((kind, seed) for seed in itertools.count(args.first_seed) for kind in args.kinds)
    for done, (kind, seed) in enumerate(itertools.islice(programs, args.count), 1):
        if fault(kind, lines := statements(kind, seed), tally):
            faults[kind] += 1
            if not args.only_count:
                lines = shrink(kind, lines)
                print(
                    f"FAULT {kind} {seed}: {fault(kind, lines)}", *lines, "", sep="\n", flush=True
                )
        if done % 250 == 0 or done == args.count:
            print(f"{done} programs, faults: {dict(faults)}, {dict(tally)}", flush=True)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
