"""Reports on disk."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from compile_safe_log._breaks import GraphBreakReport
from compile_safe_log._breaks.json_format import NotAReportError
from compile_safe_log._cli.errors import CommandError


def write_report(path: Path, report: GraphBreakReport) -> None:
    """Replace the file in one step, so that a process killed meanwhile leaves the old one whole."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        draft.write_text(report.to_json(), encoding="utf-8")
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def read_report(path: Path) -> GraphBreakReport:
    try:
        return GraphBreakReport.from_json(path.read_bytes())
    except OSError as error:
        raise CommandError(
            f"cannot read {str(path)!r}: {error.strerror}. "
            "Give the files that `compile-safe-log run --json` wrote, or their folder."
        ) from error
    except ValueError as error:
        raise CommandError(f"cannot read {str(path)!r}: {error}") from error


def read_folder(folder: Path) -> dict[Path, GraphBreakReport]:
    """The reports in a folder. Other JSON, such as a model's config, is passed over."""
    reports = {}
    for path in sorted(folder.glob("*.json")):
        try:
            reports[path] = read_report(path)
        except CommandError as error:
            if not isinstance(error.__cause__, NotAReportError):
                raise
    return reports
