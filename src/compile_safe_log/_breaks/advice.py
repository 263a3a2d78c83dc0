"""One line of advice for each of the commonest breaks that are not logging."""

from __future__ import annotations

import re

# Each pattern is PyTorch's wording in the supported releases. The first that matches counts.
_ADVICE = {
    r"Data-dependent branching": (
        "Choose with torch.where or torch.cond, so that Python need not know the tensor's value."
    ),
    r"Tensor\.item": (
        "Keep the value as a tensor, or set torch._dynamo.config.capture_scalar_outputs = True."
    ),
    r"tolist": "Keep the values in a tensor, or call .tolist() outside the compiled function.",
    r"dynamic shape operator": (
        "Keep the shape fixed, with a mask or torch.where, or set "
        "torch._dynamo.config.capture_dynamic_output_shape_ops = True."
    ),
    r"data dependent operator": (
        "Use an op that returns a tensor, such as (a == b).all() for torch.equal(a, b)."
    ),
    r"Tensor\.backward": "Compile the forward pass, and call backward() outside it.",
    r"_dynamo\.graph_break\(\)|skip function graph_break": (
        "The code asks for this break. Remove the call if it is no longer needed."
    ),
    r"\.disable\(\)": (
        "The callee has torch.compiler.disable. Remove that, or call it outside the compiled code."
    ),
    r"function marked as skipped|unsupported builtin|a time function": (
        "Call it outside the compiled function and pass the result in, or wrap it with "
        "torch.library.custom_op."
    ),
}


def advice_for(reason: str) -> str:
    headline = reason.strip().partition("\n")[0]
    return next((text for key, text in _ADVICE.items() if re.search(key, headline, re.I)), "")
