"""`compile-safe-log diagnose`: what each rank was doing when the job died or hung."""

from __future__ import annotations

import argparse
import json
from typing import Any

from compile_safe_log._cli.commands.logs import add_run_arguments, chosen_run
from compile_safe_log._ranks.reading.runs import find_run
from compile_safe_log._settings.ranks import parse_count, parse_seconds
from compile_safe_log._terminal import print_lines


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "diagnose",
        help="find the rank that died, hangs or is slow, from the flight recorder",
        description="Read the flight recorder of a dead or a running job. "
        "Exits with 1 if there is a finding.",
        allow_abbrev=False,
    )
    add_run_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--last", metavar="N", default="5", help="entries per rank (default: 5)")
    parser.add_argument(
        "--stalled-after",
        metavar="SECONDS",
        help="how long a running job may stand still "
        "(default: 10 if a rank is held up, or more if the job often pauses longer; else 300)",
    )
    parser.set_defaults(handler=_diagnose)


def _diagnose(args: argparse.Namespace) -> int:
    from compile_safe_log._recorder.diagnosis import examination, rendering

    last = parse_count("--last", args.last, least=1)
    limit = args.stalled_after
    stalled_after = None if limit is None else parse_seconds("--stalled-after", limit)
    number = chosen_run(args, "ring").number
    result = examination.diagnose(
        lambda: find_run(args.directory, number, "ring"), last, stalled_after
    )
    print_lines(
        [json.dumps(rendering.as_json(result), indent=1)]
        if args.json
        else rendering.as_text(result)
    )
    return 1 if result.findings else 0
