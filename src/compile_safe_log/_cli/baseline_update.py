"""Write a baseline from a run, for the command line and the pytest plugin."""

from __future__ import annotations

import collections
import tempfile

from compile_safe_log._breaks.gate.baseline import VERSION, Accepted, Baseline, dumps
from compile_safe_log._breaks.gate.findings import compare
from compile_safe_log._breaks.job_reports import Job
from compile_safe_log._cli.report_files import replace_file


def check_writable(baseline: Baseline) -> None:
    """Fail before a long run, not after it."""
    baseline.read_before_update()
    try:
        tempfile.TemporaryFile(dir=next(up for up in baseline.path.parents if up.exists())).close()
    except OSError as error:
        raise _unwritable(baseline, error) from None


def update(baseline: Baseline, job: Job, *, only_add: bool = False) -> str:
    """Write the baseline, and return a sentence on what changed."""
    old = baseline.read_before_update()
    known = old.keys if old else []
    # A part of a suite must not raise the version: the other tests' recompilations would be new.
    version = old.version if old and only_add else VERSION
    new, unused = compare(Accepted(known, version).findings(job), known)
    removed = [] if only_add else unused
    if old and old.version == version and not new and not removed:
        return f"{baseline.name} is up to date."
    kept = collections.Counter(known) - collections.Counter(removed)
    keys = [*kept.elements(), *(finding.key for finding in new)]
    try:
        replace_file(baseline.path, dumps(keys, version))
    except OSError as error:
        raise _unwritable(baseline, error) from None
    return f"Wrote {baseline.name}: {len(new)} added, {len(removed)} removed, {len(keys)} in all."


def _unwritable(baseline: Baseline, error: OSError) -> Exception:
    return baseline.error(f"cannot be written: {error.strerror}. Choose another path")
