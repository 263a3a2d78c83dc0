"""A private name of torch that is gone turns off its feature, and nothing else."""

import ast
import re
from pathlib import Path

import pytest
import torch
from compile_support import assert_same_results, log, run, without_resume_names

import compile_safe_log
from compile_safe_log import _state
from compile_safe_log._dynamo.internals import lookup
from compile_safe_log._dynamo.seams.activation import seam_states

PACKAGE = Path(compile_safe_log.__file__).parent
FEATURES = sorted({feature for _, feature in lookup.sought} - {"counter", "reset", "doctor"})


def step(x):
    y = x + 1
    if y[0] > 0:
        log.info(f"total {y.sum().item()}")
    log.info("done")
    return y * 2


def test_this_release_has_every_name():
    assert not any(lookup.missing.values())
    assert len(lookup.sought) > 250


def test_only_internals_names_a_private_module_or_a_class_of_dynamos():
    for path in PACKAGE.rglob("*.py"):
        if path.parent.name != "internals" and "_dynamo" in path.parts:
            tree = ast.parse(path.read_text())
            code = [
                ast.unparse(n)
                for n in ast.walk(tree)
                if isinstance(n, (ast.Attribute, ast.Import, ast.ImportFrom))
            ]
            assert not [line for line in code if re.search(r"\btorch\._[^_]", line)], path
            texts = [n.value for n in ast.walk(tree) if isinstance(n, ast.Constant)]
            assert not [text for text in texts if re.fullmatch(r"[A-Z]\w+Variable", str(text))], (
                path
            )


def test_a_name_that_is_gone_is_noted_for_its_feature(monkeypatch):
    monkeypatch.setattr(lookup, "missing", missing := lookup.defaultdict(list))
    monkeypatch.setattr(lookup, "sought", [])
    find = lookup.Finder("feature")
    assert find(".variables:NoSuchVariable") is lookup.Absent
    assert find.since(99, 0)(".variables:NotYetVariable") is lookup.Absent
    assert find(".no_such_module:x|.variables:ConstantVariable", "value gone") is not lookup.Absent
    assert missing == {"feature": ["variables.NoSuchVariable", "ConstantVariable.gone"]}


@pytest.mark.parametrize("feature", FEATURES)
def test_without_a_feature_the_records_are_right_and_one_warning_says_so(
    monkeypatch, caplog, feature
):
    compile_safe_log.uninstall()
    with monkeypatch.context() as patch:
        patch.setitem(lookup.missing, feature, ["some.name"])
        compile_safe_log.install()
        got, expected = run(step, backend="eager"), run(step)
        states = seam_states()
        compile_safe_log.uninstall()
    assert without_resume_names(got.entries) == expected.entries
    assert_same_results(got, expected)
    assert bool(got.decisions) == (feature != lookup.CORE)
    (notice,) = (r.getMessage() for r in caplog.records if r.name == "compile_safe_log")
    assert "torch has no some.name" in notice
    assert any("some.name" in state.detail and not state.active for state in states)


def test_uninstall_clears_all_that_was_remembered():
    compile_safe_log.install("print=defer")
    torch.compile(step, backend="eager")(torch.ones(1))
    assert _state.programs
    compile_safe_log.uninstall()
    tables = [
        value
        for name, value in vars(_state).items()
        if isinstance(value, (dict, list, set))
        and name not in ("_TABLES", "_caches", "_class_caches", "__builtins__", "__annotations__")
    ]
    assert not any(tables)
    assert not any(cache.cache_info().currsize for cache in _state._caches)


def test_one_module_stands_between_the_package_and_dynamos_side_effects():
    files = Path(compile_safe_log.__file__).parent.rglob("*.py")
    users = {path.name for path in files if "output.side_effects" in path.read_text("utf-8")}
    assert users == {"side_effects.py"}
