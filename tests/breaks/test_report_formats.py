"""A report as JSON and as text, alone and merged with other processes'."""

import dataclasses
import json
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compile_safe_log import GraphBreakReport
from compile_safe_log._breaks.counter import Counter
from compile_safe_log._breaks.entries import CallSite, FrameEvent, GraphBreak
from compile_safe_log._breaks.gate.budget import Budget
from compile_safe_log._breaks.gate.verdict import Gate
from compile_safe_log._breaks.job_reports import Job
from compile_safe_log._breaks.text import table
from compile_safe_log._dynamo.counting.events import FrameOutcome

counts = st.integers(min_value=0)
any_text = st.text(st.characters(exclude_categories=["Cs"]), max_size=20)


def entries(kind):
    strategies = {"str": any_text, "int": counts, "bool": st.booleans()}
    fields = {field.name: strategies[field.type] for field in dataclasses.fields(kind)}
    return st.lists(st.builds(kind, **fields), max_size=2)


reports = st.builds(
    GraphBreakReport,
    graphs=counts,
    breaks=entries(GraphBreak),
    recompilations=entries(FrameEvent),
    fallbacks=entries(FrameEvent),
    deferred=entries(CallSite),
    dropped=entries(CallSite),
    package_faults=entries(FrameEvent),
    unmatched_rules=st.lists(any_text, max_size=2),
    unfinished=st.booleans(),
    rank=st.none() | counts,
    world_size=st.none() | counts,
)


def a_break(lineno, **fields):
    return GraphBreak(
        filename="model.py", lineno=lineno, function="f", source="g()", reason="why", **fields
    )


SAMPLE = GraphBreakReport(graphs=2, breaks=[a_break(7, is_logging=True, why="w", advice="a")])


@given(reports)
def test_json_round_trip(report):
    assert GraphBreakReport.from_json(report.to_json()) == report


@given(reports)
def test_no_text_can_drive_the_terminal(report):
    for text in (str(report), Job({"\x1b": report, "b": SAMPLE}).render(colour=False)):
        assert not [c for c in text if (c < " " and c not in "\n\t") or "\x7f" <= c <= "\x9f"]


def test_the_format_is_frozen():
    assert json.loads(SAMPLE.to_json()) == {
        "format": "compile-safe-log/graph-breaks",
        "version": 1,
        "graphs": 2,
        "breaks": [
            {
                "filename": "model.py",
                "lineno": 7,
                "function": "f",
                "count": 1,
                "path": "",
                "qualname": "",
                "source": "g()",
                "reason": "why",
                "is_logging": True,
                "why": "w",
                "advice": "a",
            }
        ],
        "recompilations": [],
        "fallbacks": [],
        "deferred": [],
        "dropped": [],
        "rank": None,
        "world_size": None,
        "package_faults": [],
        "unmatched_rules": [],
        "unfinished": False,
        "second_runs": [],
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_other_tools_save_it(encoding):
    document = {**json.loads(SAMPLE.to_json()), "graphs": 2.0, "added later": 1}
    del document["rank"], document["package_faults"], document["unmatched_rules"]
    del document["unfinished"], document["breaks"][0]["path"], document["breaks"][0]["qualname"]
    text = json.dumps(document, indent="\t", sort_keys=True).replace("\n", "\r\n")
    assert GraphBreakReport.from_json(text.encode(encoding)) == SAMPLE


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2.*Upgrade"),
        ('"format"', '"other"', "not a graph-break report"),
        ('"breaks"', '"other"', "breaks is missing"),
        ('"lineno": 7', '"lineno": "7"', r"breaks\[0\].lineno is '7', not a whole number"),
        ('"is_logging": true', '"is_logging": "false"', "not true or false"),
        ('"graphs": 2', '"graphs": -2', "graphs is -2"),
        ('"graphs": 2', '"graphs": true', "graphs is True"),
        ('"dropped": []', '"dropped": [', "damaged, or not JSON"),
    ],
)
def test_bad_json_names_its_cause(old, new, message):
    with pytest.raises(ValueError, match=message):
        GraphBreakReport.from_json(SAMPLE.to_json().replace(old, new))


def test_the_table():
    assert str(SAMPLE).splitlines() == [
        "2 graphs, 1 graph break (1 from logging), 0 recompilations",
        "",
        "Graph breaks",
        "  line        function  count  kind     source",
        "  model.py:7  f         1      logging  g()",
        "      PyTorch: why",
        "      Why:     w",
        "      Fix:     a",
    ]


def test_a_notebook_gets_tables_with_fallbacks_first():
    eager = FrameEvent(filename="model.py", lineno=1, function="<lambda>", cause="<b>&")
    page = ElementTree.fromstring(
        f"<div>{dataclasses.replace(SAMPLE, fallbacks=[eager])._repr_html_()}</div>"
    )
    assert [title.text for title in page.iter("h4")] == ["Fell back to eager", "Graph breaks"]
    cells = [cell.text for cell in page.find("table").iter("code")]
    assert cells == ["model.py:1", "<lambda>", "1", "<b>&"]


def test_columns_line_up_whatever_the_script():
    assert table([["e\u0301", "a"], ["\u6a21", "b"]]) == ["e\u0301   a", "\u6a21  b"]


def ranks(*lines_by_rank):
    return {
        f"rank{rank}.json": GraphBreakReport(
            graphs=len(lines), breaks=list(map(a_break, lines)), rank=rank, world_size=6
        )
        for rank, lines in enumerate(lines_by_rank)
    }


def test_a_common_break_is_shown_once():
    job = Job(ranks([1], [1], [1]))
    assert job.total.breaks == [a_break(1)]
    assert job.render(colour=False).startswith("ranks 0-2: 1 graph, 1 graph break")
    assert job.absent_ranks() == "No report from ranks 3-5, of 6."


def test_ranks_that_differ_are_pointed_out():
    rows = [
        " ".join(line.split())
        for line in Job(ranks([1], [1], [1, 2], [1])).render(colour=False).splitlines()
    ]
    assert "model.py:1 f 1 other all g()" in rows
    assert "model.py:2 f 1 other rank 2 g()" in rows
    assert rows[-3:] == [
        "Processes differ",
        "ranks 0-1, 3 1 graph, 1 graph break (0 from logging), 0 recompilations",
        "rank 2 2 graphs, 2 graph breaks (0 from logging), 0 recompilations",
    ]


def test_a_fault_of_the_package_on_one_rank_is_listed():
    counter = Counter()
    counter._on_frame(FrameOutcome("model.py", 3, "f", graphs=1, package_fault="KeyError: 'x'"))
    job = Job({"a": GraphBreakReport(1, [], [], [], [], [], 0, 2), "b": counter.report})
    assert job.total.package_faults == counter.report.package_faults
    assert job.render(colour=False).splitlines()[2:] == [
        "Compiled without compile_safe_log",
        "  line        function  count  cause",
        "  model.py:3  f         1      KeyError: 'x'",
    ]


def test_an_idle_rank_fails_a_budget():
    assert Gate(Budget(1)).judge(Job(ranks([1], []))).failures == [
        "The budget does not pass, because rank 1 compiled nothing."
    ]
