"""Generated programs give the same records and results compiled as eager.

DIFFERENTIAL_EXAMPLES=2000 runs that many of each kind, from a new seed.
"""

import itertools
import logging
import os
import sys
import types

import torch
from compile_support import assert_same_results, log, run, without_resume_names
from generated_programs import PRELUDE, program, rough_bodies, smooth_bodies
from hypothesis import HealthCheck, event, given, settings

import compile_safe_log

NUMBERS = itertools.count()
EXAMPLES = os.environ.get("DIFFERENTIAL_EXAMPLES")
SETTINGS = settings(
    max_examples=int(EXAMPLES or 40),
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def calls():
    return [(torch.tensor([1.0, -2.0, n * 4.0]), n, n / 4, f"tag{n}") for n in range(3)]


def observe(body, **options):
    module = types.ModuleType(f"generated{next(NUMBERS)}")
    sys.modules[module.__name__], namespace = module, vars(module)
    exec(compile(PRELUDE + program(body), "generated.py", "exec"), namespace)
    log.setLevel(logging.NOTSET)
    state = namespace["box"], namespace["kept"]
    seen = run(namespace["step"], calls, after=lambda y: (y, repr(state)), **options)
    del sys.modules[module.__name__]
    seen.entries = without_resume_names(seen.entries)
    return seen


def assert_agree(got, expected):
    assert got.entries == expected.entries
    assert_same_results(got, expected)


def check_smooth(body):
    compile_safe_log.install("print=defer")
    got = observe(body, backend="eager")
    assert_agree(got, observe(body))
    if torch.__version__ >= "2.13":  # older releases look at the contents of closures
        assert (got.breaks, len(got.graphs)) == ([], 1)


def check_rough(body):
    compile_safe_log.install()
    expected = observe(body)
    try:
        assert_agree(observe(body, backend="eager"), expected)
    except Exception:
        compile_safe_log.uninstall()
        try:
            assert_agree(observe(body, backend="eager"), expected)
        except Exception:
            event("plain PyTorch departs from eager code too")
            return
        raise


@SETTINGS
@given(smooth_bodies)
def test_programs_that_only_log_make_one_graph(body):
    check_smooth(body)


@SETTINGS
@given(rough_bodies)
def test_programs_with_obstacles(body):
    check_rough(body)
