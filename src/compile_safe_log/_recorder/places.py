"""Tell from a stack where a rank is in the user's code, and what it is doing there."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from compile_safe_log._recorder.ring.beats import Frame, Frames, Stack

# Python, PyTorch, this package, and what the compiler generates. Paths may be another host's.
_MACHINERY = re.compile(
    r"^<(?!string>|stdin>)|/lib(64)?/python3\.\d+t?/(?!(site|dist)-packages/)|/compile_safe_log/"
    r"|-packages/(torch|wrapt)/|/bin/compile-safe-log$|/c[a-z0-9]{51}\.py$"
    r"|/torch/(_\w+|amp|autograd|cuda|distributed|fx|multiprocessing|nn|optim|serialization|utils)\b"
)
_INSTALLED = re.compile(r"/(site|dist)-packages/")

_C10D = "/torch/distributed/distributed_c10d.py"
_COLLECTIVE = re.compile(r"_?(all_|barrier|broadcast|gather|reduce|scatter)")
_UNCOUNTED = re.compile(
    r"i?send|i?recv|batch_isend|monitored_barrier|init_process_group|new_(sub)?group|split_group"
)
# These compute, and also communicate or wait for a device that does.
_MAY_WAIT = re.compile(
    r"/torch/(autograd/graph|cuda/|distributed/|nn/parallel/|_tensor(_str)?\.py)"
)
_OUR_READS = re.compile(r"/compile_safe_log/_(dynamo|plan)/")  # of tensors that are to be logged
_PIPELINE = re.compile(r"/(distributed/pipelining|pipeline_parallel|deepspeed/runtime/pipe)/")
_GRAPH = re.compile(
    r"^<eval_with_key>|/torch/(_functorch/_aot_autograd/runtime_wrappers|_inductor/output_code)\.py"
)
_COMPILER = re.compile(r"/torch/(_dynamo/convert_frame|_inductor/(compile_fx|async_compile))\.py")
_SAVING = re.compile(r"/torch/(serialization\.py|distributed/checkpoint/)|/safetensors/")
_SAVING_NAME = re.compile(
    r"(?<![a-z])(save|write|load)_?\w*(checkpoint|ckpt|snapshot|pretrained)|save_(model|state)"
)
_EVALUATING_NAME = re.compile(r"(^|_)(eval|evaluate|evaluation|validate|validation)(_|$)")
POLLING_NAME = re.compile(r"(^|_)(wait|poll|barrier)(_|$)")
_STEADY_SECONDS = 3.0

COMPILING = "compiling"
CHECKPOINTING = "saving or loading a checkpoint"
LOADING = "waiting for a DataLoader worker"
BACKWARD = "a backward pass"


class Waiting(enum.IntEnum):
    """Whether a rank is waiting for other ranks."""

    NO = 0
    MAYBE = 1
    YES = 2


class Activity(NamedTuple):
    waiting: Waiting = Waiting.NO
    call: str | None = None  # what it waits in, or may
    is_counted: bool = False  # the call is a collective
    task: str | None = None
    graph: str | None = None  # whose compiled graph is running


class Place(NamedTuple):
    """Equal for ranks at the same place, whatever folders their hosts keep the code in."""

    callers: Frames  # the program's frames, outermost first, with no folders
    own: Frame | None  # the innermost that is the user's
    inner: Frame | None  # the innermost, if that is a library's
    activity: Activity


class Sighting(NamedTuple):
    place: Place
    line: int  # of `place.own`, which has 0 there if the line keeps changing
    seconds: float | None


def is_evaluation(frame: Frame) -> bool:
    return bool(_EVALUATING_NAME.search(frame.function)) and not _is_machinery(frame.file)


def is_pipeline(frame: Frame) -> bool:
    return bool(_PIPELINE.search(frame.file))


def shows_task(frame: Frame) -> bool:
    """Return whether a frame says what the rank is doing, however far out it is."""
    is_named = _SAVING_NAME.search(frame.function) or _COMPILER.search(frame.file)
    return bool(is_named) or is_evaluation(frame) or is_pipeline(frame)


@functools.lru_cache(maxsize=4096)
def _is_machinery(file: str) -> bool:
    return bool(_MACHINERY.search(file))


def is_users(frame: Frame) -> bool:
    return not _is_machinery(frame.file) and not _INSTALLED.search(frame.file)


def short(frame: Frame) -> Frame:
    function = re.sub(r"^torch_dynamo_resume_in_(\w+?)(_at_\d+)+$", r"\1", frame.function)
    return Frame(frame.file.rpartition("/")[2], frame.line, function)


@functools.lru_cache(maxsize=4096)
def program_depths(frames: Frames) -> tuple[int, ...]:
    """Where the program's frames are. A forked child still has its parent's above its own."""
    starts = [
        depth
        for depth, frame in enumerate(frames)
        if frame.function == "_bootstrap" and frame.file.endswith("/multiprocessing/process.py")
    ]
    depths = range(max(starts, default=0), len(frames))
    return tuple(depth for depth in depths if not _is_machinery(frames[depth].file))


def leading_stack(stacks: Sequence[Stack]) -> Stack | None:
    """The main thread's, unless that only waits for the thread that does the work."""
    if not stacks:
        return None
    main, *others = stacks
    joins = any(
        frame.function in ("join", "_shutdown") and frame.file.endswith("/threading.py")
        for frame in main.frames[-2:]
    )
    if not joins and any(map(is_users, main.frames)):
        return main
    working = [stack for stack in others if any(map(is_users, stack.frames))]
    return max(working, key=lambda each: _activity(each.frames, each.calls).waiting, default=main)


def is_nearby(one: Stack, other: Stack) -> bool:
    """Whether one loop could have both: they part only in the last function of the shorter."""
    first, second = ([each.frames[d] for d in program_depths(each.frames)] for each in (one, other))
    shared = min(len(first), len(second)) - 1
    return shared > 0 and first[:shared] == second[:shared]


@functools.lru_cache(maxsize=4096)
def sight(stack: Stack) -> Sighting:
    """In a loop, the place is the function that stays, and not whatever it has just called."""
    frames, held, stayed = stack.frames, stack.held, stack.stayed
    least = min(max(stayed, default=0.0) / 2, _STEADY_SECONDS)
    depths = program_depths(frames) or tuple(range(len(frames))[-1:])
    depths = tuple(depth for depth in depths if not least or stayed[depth] >= least) or depths[:1]
    callers = {
        depth: short(
            frames[depth]._replace(line=0) if least and held[depth] < least else frames[depth]
        )
        for depth in depths
    }
    activity = _activity(frames, stack.calls)
    if not callers:
        return Sighting(Place((), None, None, activity), 0, None)
    inner = max(callers)
    own = max((depth for depth in callers if is_users(frames[depth])), default=inner)
    library = callers[inner] if inner != own else None
    place = Place(tuple(callers.values()), callers[own], library, activity)
    times = held if callers[own].line else stayed
    return Sighting(place, frames[own].line, times[own] if least else None)


@functools.lru_cache(maxsize=4096)
def _activity(frames: Frames, calls: str | None) -> Activity:
    depths = program_depths(frames)
    inside = frames[depths[-1] + 1 :] if depths else frames
    task = _task(frames, inside, [frames[depth] for depth in depths])
    graph = None if task == COMPILING else _graph(frames)
    name = next((frame.function for frame in inside if frame.file.endswith(_C10D)), "")
    if _COLLECTIVE.match(name) or _UNCOUNTED.match(name):
        return Activity(Waiting.YES, name, not _UNCOUNTED.match(name), task, graph)
    if task is not None:
        return Activity(task=task, graph=graph)
    if calls == "wait" and (not inside or "/torch/distributed/" in inside[-1].file):
        return Activity(Waiting.YES, "wait()", graph=graph)
    if inside and _MAY_WAIT.search(inside[-1].file):
        return Activity(Waiting.MAYBE, _entry_point(inside), graph=graph)
    if calls and (not inside or "/torch/" in inside[-1].file):
        return Activity(Waiting.MAYBE, f"{calls}()", graph=graph)
    uses_device = any(_GRAPH.search(each.file) or _OUR_READS.search(each.file) for each in inside)
    return Activity(Waiting.MAYBE if uses_device else Waiting.NO, graph=graph)


def _entry_point(inside: Frames) -> str:
    """The call as the user wrote it, or else the innermost."""
    names = [frame.function for frame in inside]
    return "backward" if "backward" in names else names[-1]


def _task(frames: Frames, inside: Frames, program: list[Frame]) -> str | None:
    if any(_COMPILER.search(frame.file) and frame.function != "<module>" for frame in frames):
        return COMPILING
    if any("/torch/utils/data/" in frame.file for frame in frames):
        # A data set may well call `torch.load`, and that is no checkpoint.
        return LOADING if any(frame.function == "_try_get_data" for frame in inside) else None
    saves = any(
        _SAVING.search(frame.file) and "load" not in frame.function
        for frame in frames
        if not frame.function.startswith("_")
    )
    is_named = any(_SAVING_NAME.search(frame.function) for frame in program)
    return CHECKPOINTING if saves or is_named else None


def _graph(frames: Frames) -> str | None:
    """Dynamo's rewritten function calls its graph through a wrapper in `eval_frame`."""
    start = next((depth for depth, each in enumerate(frames) if _GRAPH.search(each.file)), None)
    if start is None:
        return None
    for frame in reversed(frames[:start]):
        if frame.function == "_engine_run_backward":
            return BACKWARD
        if not _is_machinery(frame.file):
            break
    wrappers = [d for d in range(1, start) if frames[d].file.endswith("/_dynamo/eval_frame.py")]
    if not wrappers:
        return None  # a traced or exported module, which defers nothing
    callers = reversed(frames[: wrappers[-1]])
    compiled = next((short(each) for each in callers if not _is_machinery(each.file)), None)
    return "a module" if compiled is None else f"{compiled.function} ({compiled.file})"
