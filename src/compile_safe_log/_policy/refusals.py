"""Why a call cannot be deferred faithfully, and what its author can do."""

from __future__ import annotations


class Refusal(Exception):
    def __init__(self, why: str, advice: str) -> None:
        super().__init__(why, advice)
        self.why = why
        self.advice = advice


class BranchRefusal(Refusal):
    """The fault is not with a log call: the branch around it does something else as well."""


def changed_tensor() -> Refusal:
    return Refusal(
        "it is given an object that may hold a tensor which the compiled code changes later",
        "Log the tensor or the fields that you need, not the object.",
    )


def unsupported_value(name: str) -> Refusal:
    return Refusal(
        f"an argument ({name}) is made inside the compiled code and cannot be copied as it is",
        "Log its fields, or tensors, numbers, text and containers of those.",
    )


def unsupported_tensor(what: str) -> Refusal:
    return Refusal(
        f"it is given {what}, and a copy might fail or differ",
        "Log a plain summary of it, such as its shape or its norm.",
    )


def unsupported_state(place: str) -> Refusal:
    return Refusal(
        f"the compiled code has put something that cannot be copied in {place} for a while, where "
        "a filter, a handler or an argument could look at it",
        "Log before that change, or make it outside the compiled code.",
    )


def lost_write(what: str) -> Refusal:
    return Refusal(
        f"the compiled code changes {what}, which PyTorch does only where the graph breaks",
        "Keep that state in a plain object or container, and read it before any subgraph does.",
    )


def unsafe_write(what: str) -> Refusal:
    return Refusal(
        f"the compiled code changes {what}, and PyTorch may see that only where the graph breaks",
        "Keep that state in a plain object or container, and reach it in one way.",
    )


def keeps_failing(value: str) -> Refusal:
    return Refusal(
        f"it needs a guard on `{value}`, which has changed twice and compiled the function again",
        "Work that part of the message out in the caller, and pass it in as text or a number.",
    )


def later_call_keeps_failing(value: str) -> Refusal:
    return Refusal(
        f"a later call needs a guard on `{value}`, which keeps compiling the function again",
        "Work that part of the later message out in the caller, and pass it in as a number.",
    )


def same_graph(value: str) -> Refusal:
    return Refusal(
        f"a guard on `{value}` has compiled the function three more times, to the same graph",
        "If a message needs that value, work it out in the caller and pass it in as a number.",
    )


def arm_reads(value: str) -> Refusal:
    return Refusal(
        f"only an arm of the branch reads `{value}`, and a guard on that would compile the "
        "function again whenever it changes",
        "Work that part of the message out in the caller, and pass it in as text or a number.",
    )


def too_many_versions(count: int) -> Refusal:
    return Refusal(
        f"as one graph the function was compiled {count} times, and its parts may need fewer",
        "TORCH_LOGS=recompiles shows what changes. Or raise Dynamo's recompile_limit.",
    )


def may_be_caught(cause: str) -> Refusal:
    return Refusal(
        f"{cause}, and the `try` or `with` around it could not catch that after the graph",
        "Move the call out of the block.",
    )


def cannot_format() -> Refusal:
    return Refusal("formatting its message raises an exception", "Correct the format.")


def simulated_exception() -> Refusal:
    return Refusal(
        "it can see an exception that Dynamo has simulated, whose text may not be Python's",
        "Log a text of your own, and leave the exception unnamed.",
    )


def gauge() -> Refusal:
    return Refusal(
        "it reads a clock or a memory figure, which means nothing inside a graph",
        "Measure around the compiled call.",
    )


def inside(place: str) -> Refusal:
    return Refusal(
        f"it is {place}, where a deferred call would not run when and as often as it should",
        "Return the value and log it outside, or drop the call with a mode rule.",
    )


def side_stream() -> Refusal:
    return Refusal(
        "it is given a tensor on a side stream, which may not have been written when it is read",
        "Log after the streams have been joined.",
    )


def past_generator() -> Refusal:
    return Refusal(
        "it looks up the stack from a generator, whose callers Dynamo does not keep",
        "Leave out `stacklevel` and `stack_info` there.",
    )


def inside_cache(obstacle: str) -> Refusal:
    return Refusal(
        f"it is in a cached function that {obstacle}, and Dynamo ignores the cache",
        "Move the call into a cached function of its own that does nothing but log text.",
    )


def branch_does_more(obstacle: str, filename: str, line: int) -> Refusal:
    return BranchRefusal(
        f"the branch does more than log: at {filename}:{line} it {obstacle}",
        "Give the log line a test of its own, or move the rest out of the compiled code.",
    )


def no_second_run(why: str) -> Refusal:
    return Refusal(
        f"eager code cannot do the step again when the test is true, because {why}",
        "Let the branch only log. Repair on every step, or act on it outside the compiled code.",
    )


def op_in_try(obstacle: str) -> Refusal:
    return Refusal(
        "the `try` around it could catch a tensor op's error, which it cannot inside a graph, and "
        f"eager code cannot do the step again, because the graph {obstacle}",
        "Put the `try` around the compiled call.",
    )


def joins_collective(keyword: str) -> Refusal:
    return Refusal(
        f"with {keyword} it waits for the other ranks, so it must keep its place among collectives",
        f"Leave out {keyword}, or make the call outside the compiled code.",
    )


def passes_collective(keyword: str) -> Refusal:
    return Refusal(
        f"with {keyword} it may wait for the other ranks, and so may the compiled code after it, "
        "so it must keep its place among collectives",
        f"Leave out {keyword}, or make the call at the end of the compiled code.",
    )


def ends_process(parameter: str) -> Refusal:
    return Refusal(
        f"at this {parameter} it may end the process, which must happen in its place",
        "Log an error, and end the process outside the compiled code.",
    )


def reads_frames(keyword: str) -> Refusal:
    return Refusal(
        f"with {keyword} it reads its callers' frames, which are gone after the graph",
        f"Leave out {keyword}.",
    )


def keeps_autograd_graph(keyword: str) -> Refusal:
    return Refusal(
        f"with {keyword} it keeps the tensor's autograd graph, which a copy does not have",
        f"Leave out {keyword}.",
    )


def object_with_state(name: str) -> Refusal:
    return Refusal(
        f"it is given an object with state ({name}), which it reads and may keep",
        "Log the tensor that the object returns, or log the object outside the compiled code.",
    )


def more_than_a_metric(name: str) -> Refusal:
    return Refusal(
        f"it runs a module ({name}) that may draw random numbers or read weights that change",
        "Update this metric outside the compiled code.",
    )


def state_is_read(what: str) -> Refusal:
    return Refusal(
        f"the compiled code goes on to read {what}, which the call may change",
        "Read that before the call, or outside the compiled code.",
    )


def unknown_release(label: str, parameter: str) -> Refusal:
    return Refusal(
        f"{label} has no parameter `{parameter}` in this release, so what it does is not known",
        "docs/libraries.md lists the releases that have been tried.",
    )


def result_is_used() -> Refusal:
    return Refusal("the program uses its result", "Call it as a statement.")


def captured_output(what: str) -> Refusal:
    return Refusal(
        f"the compiled code redirects or can read {what}",
        "Move the redirection around the compiled call.",
    )


def needs_seam(what: str) -> Refusal:
    return Refusal(
        f"this release of PyTorch cannot defer {what}",
        "`compile-safe-log doctor` lists what this release supports.",
    )
