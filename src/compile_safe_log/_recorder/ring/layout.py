"""The bytes of a ring file, for its writer and its reader.

This file specifies version 1. Numbers are little-endian, times are seconds since 1970, and
checksums are zlib's CRC-32. In order, a file has: PREFIX; a COUNTER at ACTIVITY_AT and one at
FORGOTTEN_AT; two copies of the status; the stack at SIGTERM as `faulthandler` writes it, or zeros;
the spare slots; `capacity` slots, with entry `s` in slot `s % capacity`; two beats, unless it ends
before them; and the stacks that `faulthandler` appends at a crash.

A status is STATUS, and the JSON text whose checksum and length that gives. Its keys are `rank`,
`local_rank`, `world_size`, `host`, `process`, `parent_pid`, `started`, `epoch`, `failure` and
`state`: running (also once killed), closed, exited or failed. It may have `exit_status`,
`thread_failure` and `started_by`, the `process` of the nearest ancestor with a ring. `process`
joins digests of the host name, boot id and pid namespace, the pid and its start time with "-".

A slot is all zeros, or an entry. END's checksum covers its time, and CHECKSUM covers ENTRY and the
text. A slot that fails either is torn, and is skipped. In ENTRY, the sequence runs from 0 across
resets; the count is how often this epoch has passed this name, or 0 after 10,000 names; and the key
is the checksum of "span NAME" or "log FILE:LINE". The text is UTF-8: the name, a zero byte, and
the message or the fields. An entry in a spare slot outranks its copy in the ring. A span is open if
it is not retired and its epoch is the status's.

A beat's CHECKSUM covers BEAT and its JSON. The whole beat with the higher number counts. Its keys,
of which the last four may be absent, are:

    changes       how many beats have found progress
    quiet, usual  the seconds without progress, and the longest earlier pause at this same stack
    collectives   for each group: NAME@FIRST_RANK, the count, and whether that leaves out sends
                  and receives. Gloo's part of a group with several backends is NAME:cpu.
    threads       the main one first. Each has a `name`; `frames` (file, line, function), outermost
                  first; the seconds for which each has `held` its line and `stayed` in its
                  function; and `calls`, a blocking method such as `wait`.
    last          true at an exit or a failure, when `threads` has the exception's frames
    pending       for each group's oldest unfinished operation: the group, its number (null for a
                  send or a receive) and its kind
    pace          null, or what `samples` samples over `seconds` show. `waits` has a pair for
                  collectives, and one with calls that may wait: the share of time in each third,
                  and the mean share between two collectives. `pipelined` is the share in sends and
                  receives. Each of `spots` is a frame, a task, a span and its share.
    sees_crashes  whether a crash would append its stacks to this file
    at_sigterm    null, or the JSON of the last beat before a SIGTERM
"""

from __future__ import annotations

import struct

MAGIC = b"CSLRING\0"
VERSION = 1

PREFIX = struct.Struct("<8sII")  # magic, version, capacity
COUNTER = struct.Struct("<Q")
ACTIVITY_AT = 16  # rises with every change, for a reader that watches
FORGOTTEN_AT = 24  # open entries for which there was no room

# The JSON status is written twice, so that one copy is whole whenever the process dies.
STATUS = struct.Struct("<II")  # checksum, length
STATUS_AT = (32, 2064)
STATUS_SIZE = 2032

STACK_AT = 4096
STACK_SIZE = 16384

SLOT_SIZE = 512
KEPT_AT = STACK_AT + STACK_SIZE
KEPT_SLOTS = 64  # for open spans that the ring has overtaken
RING_AT = KEPT_AT + KEPT_SLOTS * SLOT_SIZE

# A slot is END, CHECKSUM, ENTRY and text. Retiring rewrites END alone, so it has its own checksum.
END = struct.Struct("<Id")  # checksum, time; all zero until the span is retired
TIME = struct.Struct("<d")
CHECKSUM = struct.Struct("<I")
# sequence, time, id, count, epoch, key, level, flags, length of the text
ENTRY = struct.Struct("<QdQQIIiHH")
ENTRY_AT = END.size + CHECKSUM.size
TEXT_AT = ENTRY_AT + ENTRY.size
TEXT_LIMIT = SLOT_SIZE - TEXT_AT
NAME_LIMIT = 160

IS_SPAN = 1
IS_CUT = 2
COMPILER = "<compile>"  # stands for the file of an entry that tells of a compilation, with line 0

# The watch writes to two blocks in turn, so that one is always whole: CHECKSUM, BEAT and JSON.
BEAT = struct.Struct("<QdI")  # number, time, length of the text
WATCH_SIZE = 32768
WATCH_TEXT_AT = CHECKSUM.size + BEAT.size
WATCH_TEXT_LIMIT = WATCH_SIZE - WATCH_TEXT_AT
BEAT_SECONDS = 1.0
QUIET_SECONDS = 2.0  # without progress, before a beat has stacks
MOST_FRAMES = 100


def watch_at(capacity: int) -> int:
    """The end of the slots. A file may end here, and then has no watch."""
    return RING_AT + capacity * SLOT_SIZE


def file_size(capacity: int) -> int:
    """A crash appends its stacks."""
    return watch_at(capacity) + 2 * WATCH_SIZE
