"""The failure that a subcommand reports as one line, without a traceback."""

from __future__ import annotations


class CommandError(Exception):
    """The command cannot go on. The message is one line: the value, the cause and the fix."""
