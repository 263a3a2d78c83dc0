"""Show other people's text without letting it drive the terminal."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterable

# Control codes other than tab, Unicode's own line ends, the marks that reverse the text after
# them, and lone surrogates, which no encoding can write.
UNSAFE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""Return `text` as one line, with each control code spelt out: `\n`, `\x1b`."""
    if text.isprintable():
        return text
    return UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def warn(message: str) -> None:
    """Tell the user about a problem with logging itself.

    Not through `logging`, which is what failed, nor `warnings`, whose filters can raise.
    """
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr is gone or closed
        sys.stderr.write(f"compile-safe-log: {printable(message)}\n")
        sys.stderr.flush()


def print_lines(lines: Iterable[str]) -> None:
    """Write to stdout in whatever encoding it has, and stop quietly when `head` has had enough."""
    out = sys.stdout
    encoding = out.encoding or "utf-8"
    try:
        for line in lines:
            if not line.isascii():
                line = line.encode(encoding, "backslashreplace").decode(encoding)
            out.write(line + "\n")
        out.flush()
    except BrokenPipeError:
        # Python flushes stdout once more at exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())
