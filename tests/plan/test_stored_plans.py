"""A plan that any release has stored still runs, and one from a later release says so."""

import json
import logging
from pathlib import Path

import pytest
import torch

from compile_safe_log import _state
from compile_safe_log._dynamo import entry
from compile_safe_log._plan import nodes, runner, text
from compile_safe_log._plan.stand_ins import Scope

FIXTURES = sorted(Path(__file__).with_name("released").glob("*.json"))
PATH = ((Scope("job.py", "step", "step", "job", ""), 7),)


class Box:
    phase, calls = "before", 0

    def __str__(self):
        return self.phase


@pytest.fixture
def log():
    logger = logging.Logger("job")
    logger.lines = []
    logger.addHandler(handler := logging.Handler())
    handler.emit = lambda r: logger.lines.append((r.filename, r.lineno, r.getMessage()))
    return logger


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_the_plan_of_a_release(path, log):
    stored, box, items = json.loads(path.read_text()), Box(), [0]
    named, plan = {"log": log, "box": box, "items": items}, stored["plan"]
    values = [named[it] if type(it) is str else torch.tensor(it) for it in stored["inputs"]]

    def write_back():
        box.phase, items[:] = "after", [items[0], 1, 2]

    # This is what the compiled code of each format does.
    if text.read_plan(plan).version == 1:
        entry.replay(plan, values, later := [])
        assert (box.phase, items) == ("before", [0])
        write_back()
        entry.raise_first(later)
    else:
        entry.prepare(plan, values)
        write_back()
        entry.replay(plan, values)
    expected = [("job.py", 3, "total 3.0 of {'x': tensor([1., 2.])}")]
    expected += [("job.py", 8, "call 1: inside [0, 1]")] * stored["changes"]
    assert log.lines == expected
    assert (box.phase, box.calls, items) == ("after", stored["changes"], [0, 1, 2])


def test_each_format_has_a_fixture():
    plans = (json.loads(path.read_text())["plan"] for path in FIXTURES)
    assert {text.read_plan(plan).version for plan in plans} == {*range(1, text.VERSION + 1)}


def test_a_plan_from_a_later_release_is_reported_and_ends_no_job(caplog, monkeypatch):
    monkeypatch.setattr(_state, "_causes_reported", set())
    runner.run(json.dumps({"version": text.VERSION + 1, "anything": "else"}), [])
    assert f"in format {text.VERSION + 1}" in caplog.text


def test_statements_run_in_order_under_their_conditions_and_from_their_lines(log):
    logger, flag = nodes.Slot(), nodes.Slot()
    doubled = nodes.Statement(nodes.Operation("*", [flag, nodes.Literal(2)]), PATH)
    said = nodes.method_call(logger, "error", nodes.Literal("'%s'\n"), doubled)
    plan = text.write_plan([doubled, nodes.Statement(said, PATH, [flag])], [logger, flag])
    for value in (0, 4):
        runner.run(plan, values := [log, value])
        assert values == []
    assert log.lines == [("job.py", 7, "'8'\n")]
