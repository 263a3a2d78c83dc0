"""Reports on disk. `--json a.json` also stands for a.rank0.json, a.child1.json and the like."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from compile_safe_log._breaks import GraphBreakReport
from compile_safe_log._breaks.job_reports import Job, is_only_a_launcher
from compile_safe_log._breaks.json_format import FORMAT, NotAReportError
from compile_safe_log._cli.errors import CommandError

MAX_REPORT_BYTES = 16_000_000  # some 50,000 entries
_NAMES_THE_FORMAT = re.compile(FORMAT.replace("/", r"\\?/") + '"').search  # JSON may escape a slash


def tagged(path: Path, tag: str) -> Path:
    return path.with_name(f"{path.stem}.{tag}{path.suffix}")


def tagged_files(path: Path) -> dict[Path, int | None]:
    """The files of ranks and workers that `path` stands for, each with the rank in its name."""
    tags = r"(?:\.rank(\d+))?(?:\.child\d+(?:\.\d+)*)?"
    pattern = re.compile(re.escape(path.stem) + tags + re.escape(path.suffix))
    try:
        matches = [pattern.fullmatch(name) for name in sorted(os.listdir(path.parent))]
    except OSError:
        return {}
    return {
        path.with_name(match[0]): int(match[1]) if match[1] else None
        for match in matches
        if match and match[0] != path.name
    }


def is_replaceable(path: Path) -> bool:
    """Whether the file is a report, or empty. Anything else is the user's own."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    return not start.strip() or FORMAT.encode() in start


def write_report(path: Path, report: GraphBreakReport) -> None:
    replace_file(path, report.to_json())


def replace_file(path: Path, text: str) -> None:
    """Replace the file in one step, so that a process killed meanwhile leaves the old one whole."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        draft.write_text(text, encoding="utf-8", newline="\n")
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def read_report(path: Path) -> GraphBreakReport:
    return _parse(path, _read(path))


def _parse(path: Path, data: bytes) -> GraphBreakReport:
    if len(data) > MAX_REPORT_BYTES:
        raise CommandError(
            f"cannot read {str(path)!r}: it is over {MAX_REPORT_BYTES:,} bytes, the limit for a "
            "report. Give the files that `compile-safe-log run --json` wrote."
        )
    try:
        return GraphBreakReport.from_json(data)
    except ValueError as error:
        raise CommandError(f"cannot read {str(path)!r}: {error}") from error


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_REPORT_BYTES + 1)
    except OSError as error:
        raise CommandError(
            f"cannot read {str(path)!r}: {error.strerror}. "
            "Give the files that `compile-safe-log run --json` wrote, or their folder."
        ) from error


def as_job(reports: Mapping[Path, GraphBreakReport]) -> Job:
    def is_launcher(path: Path) -> bool:
        return is_only_a_launcher(reports[path]) and any(map(reports.get, tagged_files(path)))

    return Job({str(path): report for path, report in reports.items() if not is_launcher(path)})


def read_folder(folder: Path) -> dict[Path, GraphBreakReport]:
    """The reports in a folder. A file that does not name their format is the user's own."""
    reports = {}
    for path in sorted(filter(Path.is_file, folder.glob("*.json"))):
        data = _read(path)
        if _NAMES_THE_FORMAT(data.decode(json.detect_encoding(data), "replace")):
            try:
                reports[path] = _parse(path, data)
            except CommandError as error:
                if not isinstance(error.__cause__, NotAReportError):  # it may only quote one
                    raise
    return reports
