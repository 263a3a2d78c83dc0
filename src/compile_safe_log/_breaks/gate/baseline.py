"""The file of findings that a project has accepted: JSON, sorted, with one entry on each line."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from compile_safe_log._breaks.gate.findings import TITLES, Finding, Key, findings_in
from compile_safe_log._breaks.job_reports import Job

FORMAT = "compile-safe-log/baseline"
VERSION = 2
_MOST_MEGABYTES = 16  # about 100,000 entries
_CONFLICT = re.compile(rb"^(<{7}|={7}|>{7})", re.MULTILINE)


class BaselineError(ValueError):
    """The message is one line: the file, the cause and the fix."""


class _Damaged(Exception):
    """The file is missing or broken, and writing it again would mend that."""


class Accepted(NamedTuple):
    """What a baseline holds."""

    keys: list[Key]
    version: int = VERSION
    """Version 1 says nothing of recompilations, and so allows any number."""

    def findings(self, job: Job) -> list[Finding]:
        """Return the job's findings of the kinds that this version holds."""
        return findings_in(job.total, job.members.values() if self.version > 1 else ())


@dataclasses.dataclass(frozen=True)
class Baseline:
    name: str = dataclasses.field(compare=False)
    """As the user gave it."""
    path: Path
    update_flag: str

    @classmethod
    def at(cls, name: str | os.PathLike[str], update_flag: str, folder: str = "") -> Baseline:
        """The path is fixed now, since the program may change its directory."""
        path = os.path.abspath(os.path.join(folder, os.path.expanduser(name)))
        return cls(os.fspath(name), Path(path), update_flag)

    def read(self) -> Accepted:
        try:
            return self._read()
        except _Damaged as cause:
            raise self.error(f"{cause} with {self.update_flag}") from None

    def read_before_update(self) -> Accepted | None:
        """None if it is missing or damaged. Raises for a file that must not be overwritten."""
        try:
            return self._read()
        except _Damaged:
            return None

    def error(self, rest: str) -> BaselineError:
        return BaselineError(f"the baseline {self.name!r} {rest}.")

    def _read(self) -> Accepted:
        document = self._parse(self._load())
        version, entries = document.get("version"), document.get("entries")
        if isinstance(version, int | float) and version > VERSION:
            raise self.error(
                f"has format version {version}, and this release reads up to {VERSION}. "
                "Upgrade compile-safe-log"
            )
        if version not in (1, VERSION) or not isinstance(entries, list):
            raise _Damaged('is damaged: it lacks "version" or "entries". Write it again')
        return Accepted([_key(*pair) for pair in enumerate(entries, start=1)], int(version))

    def _load(self) -> bytes:
        limit = _MOST_MEGABYTES * 10**6
        try:
            with self.path.open("rb") as file:
                data = file.read(limit + 1)
        except FileNotFoundError:
            raise _Damaged("does not exist. Check the path, or write it") from None
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}. Check the path") from None
        if len(data) > limit:
            raise self.error(f"is over the limit of {_MOST_MEGABYTES} MB. Check the path")
        if not data.strip():
            raise _Damaged("is empty. Write it")
        return data

    def _parse(self, data: bytes) -> dict[str, Any]:
        try:
            document = json.loads(data)  # given bytes, it finds the encoding and skips a BOM
            if isinstance(document, dict) and document.get("format") == FORMAT:
                return document
        except (ValueError, RecursionError) as error:
            if FORMAT.encode() in data:
                if _CONFLICT.search(data):
                    raise _Damaged("has a merge conflict. Resolve it, or write it again") from None
                raise _Damaged(f"is damaged ({error}). Write it again") from None
        raise self.error(
            f'is damaged, or another kind of file: it is not JSON with "format": "{FORMAT}". '
            f"Check the path, or delete the file and write it with {self.update_flag}"
        )


def _key(number: int, entry: object) -> Key:
    fields = {**Key._field_defaults, **entry} if isinstance(entry, dict) else {}
    values: list[Any] = [fields.get(name) for name in Key._fields]
    if not all(isinstance(value, str) for value in values) or fields["kind"] not in TITLES:
        raise _Damaged(
            f"is damaged: entry {number} needs a path, a function and a kind "
            f"({', '.join(TITLES)}), as text. Write it again"
        )
    return Key(*values).tidied()


def dumps(keys: Iterable[Key], version: int = VERSION) -> str:
    """Return the text of a baseline."""
    rows = (key._asdict() for key in sorted(keys))
    entries = ",".join(f"\n    {json.dumps(row, ensure_ascii=False)}" for row in rows)
    head = f'  "format": "{FORMAT}",\n  "version": {version},\n'
    text = f'{{\n{head}  "entries": [{entries}\n  ]\n}}\n'
    return text.encode("utf-8", "backslashreplace").decode()  # JSON's escape for a lone surrogate
