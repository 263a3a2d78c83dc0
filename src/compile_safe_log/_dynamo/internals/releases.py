"""Each way in which the supported releases of PyTorch differ, as one flag."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.lookup import Absent, missing

# Older releases run a generator to its end as soon as it is made.
HAS_LAZY_GENERATORS = names.LocalGeneratorObjectVariable is not Absent
# Older releases keep a list of the exceptions being handled for each frame.
HAS_EXCEPTION_STACK = names.ExceptionStack is not Absent
# Older releases lose `self` when they call a method that is under `lru_cache`.
BINDS_CACHED_METHODS = names.WrapperUserMethodVariable is not Absent
SHOWS_SAVED_TENSOR_HOOKS = names.saved_tensor_hooks is not Absent
HAS_UNPACK_ITERABLE = names.unpack_iterable is not Absent
HAS_FRAME_STRATEGIES = names.ConvertFrameReturn is not Absent
# Older releases trace every use of a `nested_compile_region`.
REUSES_REGIONS = bool(names.SAVE_REGION.name)
HAS_CUDAGRAPH_UNSAFE_TAG = hasattr(torch.Tag, "cudagraph_unsafe")
TRACES_STATIC_TESTS = torch.__version__ >= "2.9"
HAS_IS_EXPORTING = hasattr(torch.compiler, "is_exporting")
SOURCE_NAME_IS_METHOD = callable(getattr(names.AttrSource, "name", None))
LAMBDA_GUARDS_TAKE_STACK = "arg2" in str(
    names.GuardManager.__dict__.get("add_lambda_guard").__doc__
)
# Whether an autograd.Function's forward graph returns a flat tuple, which can be added to.
CAN_WIDEN_FUNCTIONS = "saved_for_backward_idx" in getattr(
    getattr(names.AutogradFunctionApply.__call__, "__code__", None), "co_consts", ()
)
# Older releases assert that the object of this guard is a Module.
GUARDS_ANY_INSTANCE_DICT = "Module" not in getattr(
    getattr(getattr(names.GuardBuilder, "NOT_PRESENT_IN_GENERIC_DICT", None), "__code__", None),
    "co_names",
    (),
)


def hide_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that Dynamo leaves alone, with its callees, more cheaply than `disable`."""
    if names.set_code_strategy is Absent or missing.get("own_frames"):
        return torch.compiler.disable(function)  # type: ignore[no-any-return, no-untyped-call]
    strategy = names.FrameExecStrategy(names.FrameAction.SKIP, names.FrameAction.SKIP)
    names.set_code_strategy(function.__code__, strategy)
    return function
