"""The `compile-safe-log` command, and what its subcommands share."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from compile_safe_log._cli.errors import CommandError
from compile_safe_log._settings.values import SettingError

_PROGRAM = "compile-safe-log"
_SUBCOMMANDS = ("run", "compare", "report", "doctor", "logs", "diagnose")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=_PROGRAM, description="Logging that survives torch.compile.", allow_abbrev=False
    )
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in _SUBCOMMANDS:
        importlib.import_module(f"{__name__}.commands.{name}").register(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        status: int = args.handler(args)
    except (CommandError, SettingError) as error:
        print(f"{_PROGRAM}: {error}", file=sys.stderr)
        return 2
    return status
