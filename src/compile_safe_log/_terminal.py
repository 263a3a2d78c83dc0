"""Show other people's text without letting it drive the terminal."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import TextIO

# Control codes other than tab, Unicode's own line ends, the marks that reverse the text after
# them, and lone surrogates, which no encoding can write.
UNSAFE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class _Speaker(threading.local):
    is_package = False


speaker = _Speaker()


@contextlib.contextmanager
def own_words() -> Iterator[None]:
    """What the package itself prints is not the program's output, and any rank may show it."""
    before, speaker.is_package = speaker.is_package, True
    try:
        yield
    finally:
        speaker.is_package = before


@functools.cache
def _spellings() -> dict[int, str]:
    every = "".join(map(chr, range(0xE000)))
    return {ord(each): ascii(each)[1:-1] for each in UNSAFE.findall(every)}


def printable(text: str) -> str:
    r"""Return `text` as one line, with each control code spelt out: `\n`, `\x1b`."""
    if text.isprintable():
        return text
    return text.translate(_spellings()) if UNSAFE.search(text) else text


def warn(message: str) -> None:
    """Tell the user about a problem with logging itself.

    Not through `logging`, which is what failed, nor `warnings`, whose filters can raise.
    """
    # Stderr may be gone, closed, or in the middle of a write that a signal has interrupted.
    with own_words(), contextlib.suppress(AttributeError, OSError, RuntimeError, ValueError):
        sys.stderr.write(f"compile-safe-log: {printable(message)}\n")
        sys.stderr.flush()


class OutputError(OSError):
    """Stdout takes no more, as on a full disk."""


def print_lines(lines: Iterable[str]) -> bool:
    """Write to stdout in whatever encoding it has. False once `head` has had enough.

    Raises `OutputError` if stdout cannot be written for any other reason.
    """
    out = sys.stdout
    encoding = out.encoding or "utf-8"
    for line in itertools.chain(lines, [None]):  # what reading the lines raises is not caught
        try:
            if line is None:
                out.flush()
            elif line.isascii():
                out.write(line + "\n")
            else:
                out.write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        except BrokenPipeError:
            discard_output(out)
            return False
        except OSError as error:
            raise OutputError(error.strerror or error) from None
    return True


def discard_output(stream: TextIO | None) -> None:
    """Point a stream that has failed at nothing, or Python's flush at exit would fail again."""
    if stream is not None:
        with open(os.devnull, "wb") as nothing:
            os.dup2(nothing.fileno(), stream.fileno())
