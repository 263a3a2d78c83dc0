"""The table of workloads."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from pathlib import Path

import torch

from compiled import mlp, models
from compiled.contenders import (
    BY_HAND,
    CUSTOM_OP,
    DELETED,
    LEAF_FUNCTION,
    PRINT_OP,
    REORDERABLE,
    UNCHANGED,
    reorderable,
)
from compiled.source_edits import remove_log_lines

_MLP_FORMS = UNCHANGED, DELETED, BY_HAND, REORDERABLE, CUSTOM_OP
_MLP_FORMS += (LEAF_FUNCTION,) * (torch.__version__ >= "2.13")


@dataclasses.dataclass(frozen=True)
class Workload:
    description: str
    build: Callable[[str, Path], tuple[torch.nn.Module, Callable]]
    """Given a form of the source and a scratch folder: the model, and `step(compiled_model)`."""
    forms: tuple[str, ...] = _MLP_FORMS
    modules: tuple[str, ...] = ()
    is_enabled: bool = True
    """Whether its log lines are at a level that is shown."""
    calls: int | None = None
    """In the growth series, the log calls in a step."""


def _build_mlp(write, width, batch, form, folder):
    module = mlp.load(write(UNCHANGED if form == REORDERABLE else form), folder)
    if form == REORDERABLE:
        module.log = reorderable(module.log)
    model = module.MLP(width).requires_grad_(False)
    return model, functools.partial(module.step, x=torch.randn(batch, width))


def _build_model(builder, batch, logs_in, form, _):
    module = importlib.import_module(logs_in)
    if form == REORDERABLE:
        module.logger = reorderable(module.logger)
    if form in (UNCHANGED, REORDERABLE):
        return builder(batch)
    log_pending = remove_log_lines(module, by_hand=form == BY_HAND)
    model, step = builder(batch)

    if form == DELETED:
        return model, step

    # After each call, not each step: Dynamo guards on the length of the pending list.
    def call_then_log(compiled, *arguments, **keywords):
        result = compiled(*arguments, **keywords)
        log_pending()
        return result

    return model, lambda compiled: step(functools.partial(call_then_log, compiled))


# Each model's own module, then the one that holds its log line if that is another.
_MODELS = {
    models.gpt2: ("transformers.models.gpt2.modeling_gpt2", "transformers.modeling_utils"),
    models.llama: (
        "transformers.models.llama.modeling_llama",
        "transformers.integrations.sdpa_attention",
    ),
    models.bart: ("transformers.models.bart.modeling_bart",),
    models.reformer: ("transformers.models.reformer.modeling_reformer",),
    models.flux: ("diffusers.models.transformers.transformer_flux",),
}


def _model(builder, batch, modules, size=""):
    return Workload(
        f"{size}batch {batch}. {builder.__doc__}",
        functools.partial(_build_model, builder, batch, modules[-1]),
        (UNCHANGED, DELETED, BY_HAND, REORDERABLE),
        modules,
    )


def _workloads():
    for size, width, batch in mlp.SIZES:
        for kind, line in (item for item in mlp.LINES.items() if not item[1].rule):
            write = functools.partial(mlp.with_a_line_per_block, line)
            statement = line.statement.replace("VALUE", str(line.value))
            workload = Workload(
                f"12 blocks of width {width}, batch {batch}; in each, {statement}",
                functools.partial(_build_mlp, write, width, batch),
                _MLP_FORMS + (PRINT_OP,) * (bool(line.printed) and torch.__version__ >= "2.13"),
                is_enabled=line.is_enabled,
            )
            yield f"mlp-{kind}-{size}", workload
    for builder, modules in _MODELS.items():
        for size, batch in (("small", 1), ("large", 32)):
            workload = _model(builder, batch, modules, f"width {models.WIDTH}, ")
            yield f"{builder.__name__}-{size}", workload
    yield "real-gpt2", _model(models.gpt2_124m, 1, _MODELS[models.gpt2])
    yield "real-llama", _model(models.llama_134m, 1, _MODELS[models.llama])
    for calls in (1, 10, 100, 1000):
        write = functools.partial(mlp.with_many_calls, calls)
        description = f"the small MLP, then {calls} of log.info with a number and a tensor"
        build = functools.partial(_build_mlp, write, 64, 8)
        yield f"growth-{calls}", Workload(description, build, calls=calls)


WORKLOADS = dict(_workloads())
