"""What has been found out about a frame: over the attempts at one trace, and over its versions."""

from __future__ import annotations

import enum
from collections.abc import MutableMapping
from dataclasses import dataclass, field

from compile_safe_log._policy.refusals import Refusal

# Where an instruction is: the id of its code and its index, then the same for each inlining frame.
Site = tuple[tuple[int, int], ...]
Lines = tuple[tuple[str, int], ...]  # the same, as files and line numbers


class Verdict(enum.Enum):
    """What the next trace must do at a site."""

    USED = enum.auto()  # leave the value to Dynamo, because the program uses it
    CANNOT_DEFER = enum.auto()  # leave the call to PyTorch, unless it is disabled or dropped
    NATIVE = enum.auto()  # leave every call at or under it to PyTorch. The empty site is the frame
    NATIVE_BRANCH = enum.auto()  # leave the branch to PyTorch, from whichever caller
    CANNOT_FORK = enum.auto()  # run ahead of the branch, because an arm does more than log
    COSTLY_FORK = enum.auto()  # the same, because tracing an arm would leave a guard or an import
    CANNOT_RUN_AHEAD = enum.auto()  # leave the branch to PyTorch, unless it can be forked
    COPY = enum.auto()  # copy the containers that the step is given
    NO_DEFAULT = enum.auto()  # call `getattr` without its default
    BREAK = enum.auto()  # break the graph, so that the text is made in its place


Verdicts = dict[tuple[Verdict, Site], Refusal | None]
Objection = tuple[tuple[Verdict, Site], Refusal]  # one entry of those, on a branch


class Stage(enum.Enum):
    """How much of the package an attempt at a frame uses."""

    WHOLE = enum.auto()
    WITHOUT_PLAN = enum.auto()  # to learn whether the backend fails on our nodes or on the user's
    OFF = enum.auto()


@dataclass
class History:
    """What is kept from one compilation of a function to the next, until Dynamo is reset."""

    verdicts: Verdicts = field(default_factory=dict)  # where the package has backed off
    # The calls that any function has backed off from. All histories share it.
    backed_off: MutableMapping[Lines, Refusal] = field(default_factory=dict)
    has_calls: bool = False  # whether it has removed a break
    may_break: bool = False  # whether that could be put back
    logs_in_loop: bool = False
    versions: int = 0
    graphs: dict[int, int] = field(default_factory=dict)  # by version: a hash, without the logging
    uncounted_versions: int = 0  # those that do not count towards Dynamo's limit
    # For each value whose guard fails on this call: how it fails in each version.
    failures: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class Memory:
    """What earlier attempts at the same trace have found out."""

    verdicts: Verdicts = field(default_factory=dict)
    stage: Stage = Stage.WHOLE
    error: Exception | None = None  # which ended the attempt with the whole package
    is_our_error: bool | None = None  # None until the attempt without the package has told
    logs: bool = False  # whether the frame is known to log, so that its meters are kept
    restarts: int = 0
    restarted_before_any_log_call: bool = False
