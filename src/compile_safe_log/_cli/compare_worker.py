"""One of `compare`'s runs: `python -m` this module, with a folder for results and the program."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from compile_safe_log._cli import program
from compile_safe_log._cli.errors import CommandError
from compile_safe_log._cli.tracking import Plan, Tracker

RECORDS = "records"
REFUSAL = "refusal"


def _main(folder: Path, words: list[str]) -> int:
    parser = argparse.ArgumentParser()
    program.add_arguments(parser)
    tracker = Tracker(Plan(folder / "report.json", folder / RECORDS))
    tracker.start()
    try:
        ending = program.Program.from_arguments(parser.parse_args(words)).run()
        tracker.finish(has_failed=bool(ending))
    except CommandError as error:
        (folder / REFUSAL).write_text(str(error), encoding="utf-8")
        return 2
    return 130 if isinstance(ending, KeyboardInterrupt) else ending


if __name__ == "__main__":
    sys.exit(_main(Path(sys.argv[1]), sys.argv[2:]))
