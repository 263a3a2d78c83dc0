"""The `compile-safe-log` command, and what its subcommands share."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from compile_safe_log._cli.errors import CommandError
from compile_safe_log._settings.values import SettingError
from compile_safe_log._terminal import OutputError, discard_output, own_words, printable
from compile_safe_log._version import VERSION

_PROGRAM = "compile-safe-log"
_SUBCOMMANDS = ("run", "compare", "report", "doctor", "logs", "diagnose")


class _Parser(argparse.ArgumentParser):
    """The subcommands' parsers are of this class too."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # it quotes arguments, which a shell may have expanded


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog=_PROGRAM,
        description="Logging that survives torch.compile.",
        epilog="Output is coloured only on a terminal, and not if NO_COLOR is set.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"{_PROGRAM} {VERSION}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in _SUBCOMMANDS:
        importlib.import_module(f"{__name__}.commands.{name}").register(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        if sys.stdout is None and args.command != "run":  # where stdout is the program's
            raise OutputError("it is closed")
        status: int = args.handler(args)
    except (CommandError, SettingError) as error:
        return _refuse(str(error))
    except OutputError as error:
        discard_output(sys.stdout)
        return _refuse(f"cannot write to stdout: {error}. Send the output somewhere else.")
    return status


def _refuse(message: str) -> int:
    """Say why the command cannot go on, if stderr can be written, and return the exit status."""
    lines = map(printable, f"{_PROGRAM}: {message}".split("\n"))
    try:
        with own_words():
            print(*lines, sep="\n", file=sys.stderr, flush=True)
    except OSError:
        discard_output(sys.stderr)
    return 2
