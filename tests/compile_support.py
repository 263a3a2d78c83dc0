"""Run a function eagerly and compiled, and compare all that it logs, warns and prints."""

import contextlib
import dataclasses
import logging
import os
import re
import subprocess
import sys
import textwrap
import traceback
import warnings

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import compile_safe_log
from compile_safe_log import _decisions, _state
from compile_safe_log._dynamo.seams.activation import seam_states

log = logging.getLogger("job")


def skip_bookkeeping():
    """A third of the time would go to PyTorch's timing of its guards and to its metrics."""
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
    torch._dynamo.utils.get_metrics_context()._on_exit = lambda *_: None


skip_bookkeeping()

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+$")


def needs_seam(name):
    is_active = any(state.name == name and state.active for state in seam_states())
    return pytest.mark.skipif(not is_active, reason=f"this torch has no {name} seam")


def needs_torch(version):
    return pytest.mark.skipif(
        torch.__version__ < version, reason=f"Dynamo traces this from {version}"
    )


@pytest.fixture(autouse=True)
def clean_state():
    """Each test starts with default settings, no compiled code and untouched loggers."""
    compile_safe_log.install()
    torch._dynamo.reset()
    level, handlers = logging.root.level, logging.root.handlers[:]
    logging.root.setLevel(logging.INFO)
    yield
    logging.root.setLevel(level)
    logging.root.handlers[:] = handlers
    log.setLevel(logging.NOTSET)
    for name in [name for name in logging.root.manager.loggerDict if name.startswith("job.")]:
        del logging.root.manager.loggerDict[name]
    log.filters.clear()
    log.handlers.clear()
    _state.raising_sites.clear()
    _state.frequent_arms.clear()
    compile_safe_log.install("", disable_logs=False, exclude_methods="")


class Journal(logging.Handler):
    """A handler, a stream and a `showwarning` that keep one list between them."""

    def __init__(self):
        super().__init__()
        self.entries = []
        self.records = []

    def emit(self, record):
        if record.name.split(".")[0] in ("torch", "compile_safe_log", "filelock"):
            return
        self.records.append(record)
        extra = {k: str(v) for k, v in vars(record).items() if k not in _STANDARD_FIELDS}
        error = None
        if record.exc_info and record.exc_info[1] is not None:
            frames = traceback.extract_tb(record.exc_info[2])
            error = repr(record.exc_info[1]), [(f.name, f.lineno) for f in frames]
        origin = record.filename, record.lineno, record.funcName
        self.entries.append(
            ("log", record.getMessage(), record.name, record.levelno, origin, extra, error)
        )

    def show_warning(self, message, category, filename, lineno, *_):
        if not filename.startswith(os.path.dirname(torch.__file__)):
            self.entries.append(("warning", str(message), category, filename, lineno))

    def write(self, text):
        self.entries.append(("print", text))

    @property
    def messages(self):
        return [entry[1] for entry in self.entries]


@contextlib.contextmanager
def journal(*loggers):
    seen = Journal()
    with warnings.catch_warnings(), contextlib.redirect_stdout(seen):
        warnings.simplefilter("always")
        warnings.showwarning = seen.show_warning
        for logger in (logging.root, *loggers):
            logger.addHandler(seen)
        try:
            yield seen
        finally:
            for logger in (logging.root, *loggers):
                logger.removeHandler(seen)


@dataclasses.dataclass
class Run:
    results: list
    entries: list
    graphs: list
    breaks: list
    decisions: list

    @property
    def messages(self):
        return [entry[1] for entry in self.entries]


def two_batches():
    return [(torch.tensor([1.0, 2.0, 4.0]),), (torch.tensor([-3.0, 0.5, 8.0]),)]


def run(step, calls=two_batches, *, backend=None, reset=None, after=None, **options):
    """Call `step` with each tuple that `calls()` gives: compiled, if there is a backend."""
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    torch.manual_seed(0)
    if reset:
        reset()
    counter = CompileCounterWithBackend(backend or "eager")
    function = torch.compile(step, backend=counter, **options) if backend else step
    results, decisions = [], []
    _decisions.observers.append(decisions.append)
    try:
        with journal() as seen:
            for arguments in calls():
                try:
                    result = function(*arguments)
                except (ValueError, TypeError, LookupError, ArithmeticError) as error:
                    result = repr(error)
                results.append(after(result) if after else result)
                seen.entries.append(("end of step", ""))
    finally:
        _decisions.observers.remove(decisions.append)
    breaks = list(torch._dynamo.utils.counters["graph_break"])
    return Run(results, seen.entries, counter.graphs, breaks, decisions)


def assert_same_results(got, expected):
    got, expected = (torch.utils._pytree.tree_leaves(run.results) for run in (got, expected))
    assert len(got) == len(expected)
    for left, right in zip(got, expected, strict=True):
        if isinstance(right, torch.Tensor):
            torch.testing.assert_close(left, right, equal_nan=True)
        else:
            assert left == right


def assert_deferred(step, calls=two_batches, *, graphs=1, backend="eager", eager=None, **options):
    """The compiled step logs what the eager one does, with no break, with and without fullgraph."""
    shared = {name: options.pop(name) for name in ("reset", "after") if name in options}
    expected = run(eager or step, calls, **shared)
    assert any(entry[0] != "end of step" for entry in expected.entries), "nothing was logged"
    for fullgraph in (False, True):
        got = run(step, calls, backend=backend, fullgraph=fullgraph, **shared, **options)
        assert got.entries == expected.entries
        assert_same_results(got, expected)
        assert got.breaks == []
        assert 1 <= len(got.graphs) <= graphs
    return got


def assert_dropped(step, calls=two_batches, *, graphs=1, backend="eager", eager=None, **options):
    shared = {name: options.pop(name) for name in ("reset", "after") if name in options}
    expected = run(eager or step, calls, **shared)
    compile_safe_log.install("drop")
    for fullgraph in (False, True):
        got = run(step, calls, backend=backend, fullgraph=fullgraph, **shared, **options)
        assert [entry for entry in got.entries if entry[0] == "log"] == []
        assert_same_results(got, expected)
        assert got.breaks == []
        assert 1 <= len(got.graphs) <= graphs
    compile_safe_log.install()
    return got


def assert_faithful(step, calls=two_batches, *, why=None, backend="eager", eager=None, **options):
    """The records and results are eager's, breaks or not, and the package had a part in that.

    `why` is part of its reason for leaving a call native. Without one it must have deferred a call.
    """
    expected = run(eager or step, calls, **options)
    got = run(step, calls, backend=backend, **options)
    assert without_resume_names(got.entries) == expected.entries
    assert_same_results(got, expected)
    if why:
        assert any(why in d.why for d in got.decisions if d.mode == "native"), got.decisions
    else:
        assert any(d.mode == "defer" for d in got.decisions), got.decisions
    return got


def assert_left_to_eager(step, calls=two_batches, **options):
    """Dynamo tried the step and gave up at a break, which the package was right not to remove."""
    expected = run(step, calls, **options)
    with compile_safe_log.count_graph_breaks() as report:
        got = run(step, calls, backend="eager", **options)
    assert without_resume_names(got.entries) == expected.entries
    assert_same_results(got, expected)
    assert report.fallbacks
    assert not report.deferred
    assert assert_deferred(lambda x: log.info("%s", x) or x + 1), "the package is off"
    return got


def without_resume_names(entries):
    return [*map(_without_resume_name, entries)]


def _without_resume_name(entry):
    """A call that is left to PyTorch runs in a frame that PyTorch has renamed."""
    if entry[0] != "log":
        return entry
    filename, lineno, function = entry[4]
    return (*entry[:4], (filename, lineno, _RESUMED.sub(r"\1", function)), *entry[5:])


def count_traces(action):
    """How often Dynamo begins to trace a frame while `action` runs."""
    begun, translator = [], torch._dynamo.symbolic_convert.InstructionTranslator
    original = translator.__init__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(translator, "__init__", lambda *a, **k: begun.append(1) or original(*a, **k))
        action()
    return len(begun)


def operations(graph):
    nodes = (node for node in graph.graph.nodes if node.op.startswith("call_"))
    return [getattr(node.target, "__name__", node.target) for node in nodes]


def python(folder, source, *arguments, launcher=(), check=True, **variables):
    """Run a script in a new process."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    done = subprocess.run(
        [sys.executable, *launcher, script, *arguments],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0 or not check, done.stderr[-6000:]
    return done
