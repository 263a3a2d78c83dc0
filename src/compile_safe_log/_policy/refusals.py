"""Why a call cannot be deferred faithfully, and what its author can do."""

from __future__ import annotations


class Refusal(Exception):
    def __init__(self, why: str, advice: str) -> None:
        super().__init__(why, advice)
        self.why = why
        self.advice = advice


def changed_object(name: str) -> Refusal:
    return Refusal(
        f"it can see {name} that the compiled code changes, and would see it in the wrong state",
        "Log the fields that you need, not the object that holds them.",
    )


def unsupported_value(name: str) -> Refusal:
    return Refusal(
        f"an argument ({name}) is made inside the compiled code and cannot be copied as it is",
        "Log its fields, or tensors, numbers, text and containers of those.",
    )


def may_be_caught(cause: str) -> Refusal:
    return Refusal(
        f"{cause}, and the `try` or `with` around it could not catch that after the graph",
        "Move the call out of the block.",
    )


def cannot_format() -> Refusal:
    return Refusal("formatting its message raises an exception", "Correct the format.")


def inside(place: str) -> Refusal:
    return Refusal(
        f"it is {place}, where a deferred call would not run when and as often as it should",
        "Return the value and log it outside, or drop the call with a mode rule.",
    )


def inside_cache() -> Refusal:
    return Refusal(
        "it is in a cached function that returns a value, and Dynamo ignores the cache",
        "Move the call into a cached function of its own that returns nothing.",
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
