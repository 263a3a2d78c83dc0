"""The libraries whose calls are deferred: one row each.

Recognition, modes, rule names and the graph-break counter all read this table. Classes and
functions are written "module:name", and looked up only among the modules that are loaded already.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from compile_safe_log._policy import refusals
from compile_safe_log._policy.refusals import Refusal

LEVELS = {"debug": 10, "info": 20, "warning": 30, "error": 40, "critical": 50}
SYNONYMS = {"warn": "warning", "fatal": "critical", "exception": "error"}
QUERIES = ("isEnabledFor", "getEffectiveLevel", "hasHandlers")
METRICS = "metric_writers"


@dataclass(frozen=True)
class Limit:
    """An argument with which a call can be moved only if its value is known to be safe."""

    parameter: str
    refusal: Callable[[str], Refusal]
    methods: tuple[str, ...] = ()
    """Those that take it, if not all do. A release in which one does not is left native."""
    is_safe: Callable[[Any], bool] = lambda value: value is False


@dataclass(frozen=True)
class Family:
    name: str
    """What a mode rule calls it."""
    packages: tuple[str, ...] = ()
    """Where its own code is. A method that comes from anywhere else is traced, not deferred."""
    classes: tuple[str, ...] = ()
    streams: tuple[str, ...] = ()
    """The names in `sys` whose values count as instances, of any class. Each is its own `state`."""
    is_base_class: bool = False
    """Whether its instances are the program's own objects, which also do other things."""
    methods: tuple[str, ...] = ()
    """The methods of those classes that write, and change nothing but `state`."""
    trusts_overrides: bool = False
    """Whether those methods count whoever wrote them, and return plain tensors if anything."""
    untrusted: tuple[str, ...] = ()
    """The classes for which that does not hold. Nor does it for a module with weights."""
    syncs_if: str = ""
    """The attribute of a module with which all but its first method wait for the other ranks."""
    passes_through: tuple[str, ...] = ()
    """Other methods that those call. If one is overridden, the call is traced down to it."""
    helpers: tuple[str, ...] = ()
    """Methods to trace without a guard on what the receiver holds, as those of a logger are."""
    functions: tuple[str, ...] = ()
    logger: str = ""
    """The stdlib logger to which those functions write."""
    levels: tuple[tuple[int, str], ...] = ()
    """What the values of a `level` argument stand for, if not what they do in `logging`."""
    binders: tuple[str, ...] = ()
    """Methods that return another logger or writer. A logger's change nothing."""
    factories: tuple[str, ...] = ()
    """Functions that return a logger, and change nothing."""
    is_logging: bool = False
    """Whether a bare `drop` covers it, and rules for levels and methods do."""
    other_names: tuple[str, ...] = ()
    """The rules that cover it besides its own."""
    native_by_default: str = ""
    """Why it is deferred only by a rule or under `fullgraph=True`."""
    limits: tuple[Limit, ...] = ()
    collective: Limit | None = None
    """A switch with which a call joins a collective, and must not pass one of the graph's."""
    state: tuple[str, ...] = ()
    """The classes whose instances a call changes. It stays native if the frame then reads one."""
    steady_fields: tuple[str, ...] = ()
    """The attributes of those that no call changes."""
    file_keyword: str = ""
    """The argument that names a file to write to."""
    returns_none: bool = True
    """If not, each function's own code decides."""
    result_fields: tuple[str, ...] = ()
    """The attributes of its result that may be handed to other deferred calls."""
    looks_at_caller: bool = True
    """Whether it looks up the stack, or at the exception that is being handled."""
    may_raise: str = ""
    """Why a call is expected to raise now and then."""
    is_traceable: bool = True
    """False if Dynamo must not enter a call that is left to it."""
    has_own_rules: bool = False
    """Whether it is out of reach of the rules for levels, even under a method such as `log`."""
    can_wait: bool = False
    """Whether a call that is made late, perhaps by another thread, still has the same effect."""
    closers: tuple[str, ...] = ()
    """The functions after which it would not, so that they first make the calls that are queued."""
    time_keyword: str = ""
    """The argument through which a late call is told its time."""


_LEVEL_METHODS = (*LEVELS, *SYNONYMS, "log")
_STDLIB_INSIDES = (*QUERIES, "process")

LOGGING = Family(
    "logging",
    packages=("logging",),
    classes=("logging:Logger", "logging:LoggerAdapter"),
    methods=(*_LEVEL_METHODS, "_log"),
    passes_through=_STDLIB_INSIDES,
    functions=tuple(f"logging:{name}" for name in _LEVEL_METHODS),
    factories=(
        "logging:getLogger",
        "transformers.utils.logging:get_logger",
        "diffusers.utils.logging:get_logger",
    ),
    is_logging=True,
    can_wait=True,
    closers=(
        *(f"logging:Logger.{name}" for name in ("setLevel", "addHandler", "removeHandler")),
        *(f"logging:Filterer.{name}" for name in ("addFilter", "removeFilter")),
        *(f"logging:{name}" for name in ("Handler.setLevel", "StreamHandler.setStream")),
        *(f"logging:{name}" for name in ("FileHandler.close", "disable", "shutdown")),
        *(f"logging.handlers:{name}" for name in ("QueueListener.stop", "MemoryHandler.close")),
    ),
)
WARNINGS = Family("warnings", packages=("_py_warnings",), functions=("warnings:warn",))
PRINT = Family(
    "print",
    functions=("builtins:print",),
    native_by_default="print is left native by default, so that it still shows where a job hangs",
    file_keyword="file",
    looks_at_caller=False,
)
# Its members are marked with the decorator.
DEFERRED = Family("deferred", may_raise="a deferred function can raise")

# What the rows below start from.
_WRITER = Family(
    "",
    returns_none=False,
    looks_at_caller=False,
    may_raise="a writer raises on a value that it cannot take",
    has_own_rules=True,
)
_METRIC_WRITER = replace(_WRITER, other_names=(METRICS,))
_PRINTER = replace(_WRITER, other_names=("print",), file_keyword="file", may_raise="")
_LIKE_PRINT = replace(_PRINTER, native_by_default=PRINT.native_by_default)

_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")
_FABRICS = ("lightning.fabric", "lightning_fabric")
_LIGHTNING_MODULES = tuple(f"{package}.core.module:LightningModule" for package in _LIGHTNINGS)
_FABRIC_CLASSES = tuple(f"{package}.fabric:Fabric" for package in _FABRICS)
_TENSORBOARDS = ("torch.utils.tensorboard", "tensorboardX")
_METRICS = "torchmetrics.metric:Metric", "torchmetrics.collections:MetricCollection"
_TAKE_ABSL_LEVEL = ("log", "vlog", "log_if", "log_every_n", "log_every_n_seconds", "log_first_n")
_ABSL_FATAL = -3
_CHANGE_LOGURU = ("add", "remove", "enable", "disable", "configure")

_PROMETHEUS = replace(
    _METRIC_WRITER,
    name="prometheus",
    packages=("prometheus_client",),
    classes=("prometheus_client.metrics:MetricWrapperBase",),
    methods=("inc", "dec", "set", "observe"),
    binders=("labels",),
    can_wait=True,
    closers=tuple(f"prometheus_client.metrics:MetricWrapperBase.{n}" for n in ("remove", "clear")),
    state=("prometheus_client.metrics:MetricWrapperBase",),
)

# The first row with a receiver's class and the method counts, so a subclass goes above its base.
FAMILIES = (
    Family(
        "accelerate",
        packages=("accelerate.logging", "logging"),
        classes=("accelerate.logging:MultiProcessAdapter",),
        methods=_LEVEL_METHODS,
        passes_through=(*_STDLIB_INSIDES, "_should_log"),
        is_logging=True,
        other_names=("logging",),
        limits=(Limit("in_order", refusals.joins_collective),),
        can_wait=True,
    ),
    Family(
        "absl",
        packages=("absl.logging",),
        # Not `fatal`, which ends the process: it is traced down to `log`, and refused there.
        functions=tuple(
            f"absl.logging:{name}"
            for name in (
                "debug",
                "info",
                "warning",
                "warn",
                "error",
                "exception",
                *_TAKE_ABSL_LEVEL,
            )
        ),
        logger="absl.logging:_absl_logger",
        levels=((1, "debug"), (0, "info"), (-1, "warning"), (-2, "error")),
        is_logging=True,
        other_names=("logging",),
        limits=(
            Limit("level", refusals.ends_process, _TAKE_ABSL_LEVEL, lambda n: n > _ABSL_FATAL),
            Limit("use_call_stack", refusals.reads_frames, _TAKE_ABSL_LEVEL[3:]),
        ),
    ),
    Family(
        "absl",
        packages=("absl.logging",),
        classes=("absl.logging:ABSLLogger",),
        methods=("log",),
        is_logging=True,
        other_names=("logging",),
        limits=(Limit("level", refusals.ends_process, is_safe=lambda n: n < LEVELS["critical"]),),
    ),
    LOGGING,
    Family(
        "loguru",
        packages=("loguru",),
        classes=("loguru._logger:Logger",),
        methods=(*_LEVEL_METHODS, "trace", "success"),
        passes_through=("_log",),
        binders=("bind", "opt"),
        can_wait=True,
        closers=tuple(f"loguru._logger:Logger.{name}" for name in _CHANGE_LOGURU),
        is_logging=True,
    ),
    Family(
        "structlog",
        packages=("structlog",),
        classes=("structlog._base:BoundLoggerBase", "structlog._config:BoundLoggerLazyProxy"),
        methods=(*_LEVEL_METHODS, "msg", "err", "failure"),
        passes_through=("_proxy_to_logger", "_process_event"),
        binders=("bind", "unbind", "try_unbind"),
        factories=("structlog:get_logger",),
        is_logging=True,
        returns_none=False,
        may_raise="a structlog processor can raise",
    ),
    WARNINGS,
    PRINT,
    Family(
        "tqdm",
        packages=("tqdm",),
        classes=("tqdm.std:tqdm",),
        methods=("write",),
        file_keyword="file",
        looks_at_caller=False,
    ),
    replace(
        _LIKE_PRINT,
        name="stdio",
        streams=("stdout", "stderr", "__stdout__", "__stderr__"),
        methods=("write", "flush"),
    ),
    replace(_LIKE_PRINT, name="pprint", functions=("pprint:pprint",), file_keyword="stream"),
    replace(
        _WRITER,
        name="progress_bar",
        packages=("tqdm",),
        classes=("tqdm.std:tqdm",),
        methods=(
            *("set_postfix", "set_postfix_str", "set_description", "set_description_str"),
            *("update", "refresh"),
        ),
        state=("tqdm.std:tqdm",),
        steady_fields=("total", "disable", "iterable", "leave", "unit"),
    ),
    replace(
        _PRINTER,
        name="rich",
        packages=("rich",),
        classes=("rich.console:Console",),
        methods=("print", "log"),
        functions=("rich:print",),
        limits=(
            Limit("log_locals", refusals.reads_frames, ("log",)),
            Limit("_stack_offset", refusals.reads_frames, ("log",), lambda n: n == 1),
        ),
        state=("rich.console:Console",),
        may_raise="rich raises on bad markup",
    ),
    replace(
        _METRIC_WRITER,
        name="lightning",
        packages=_LIGHTNINGS,
        classes=_LIGHTNING_MODULES,
        is_base_class=True,
        methods=("log", "log_dict"),
        limits=(Limit("enable_graph", refusals.keeps_autograd_graph),),
        collective=Limit("sync_dist", refusals.passes_collective),
        state=tuple(
            f"{package}.trainer.connectors.logger_connector.{name}"
            for package in _LIGHTNINGS
            for name in ("logger_connector:_LoggerConnector", "result:_ResultCollection")
        ),
    ),
    replace(
        _METRIC_WRITER,
        name="lightning",
        packages=(*_LIGHTNINGS, *_FABRICS, "lightning_utilities"),
        classes=tuple(f"{package}.loggers.logger:Logger" for package in _FABRICS),
        methods=("log_metrics",),
    ),
    Family(
        "warnings",
        classes=("lightning_utilities.core.rank_zero:WarningCache",),
        helpers=("warn", "deprecation", "info"),
    ),
    replace(
        _METRIC_WRITER,
        name="fabric",
        packages=_FABRICS,
        classes=_FABRIC_CLASSES,
        is_base_class=True,
        methods=("log", "log_dict"),
    ),
    replace(
        _METRIC_WRITER,
        name="accelerate_trackers",
        packages=("accelerate.accelerator",),
        classes=("accelerate.accelerator:Accelerator",),
        is_base_class=True,
        methods=("log",),
    ),
    replace(
        _PRINTER,
        name="rank_zero_print",
        packages=(*_LIGHTNINGS, *_FABRICS, "accelerate.accelerator"),
        classes=(*_LIGHTNING_MODULES, *_FABRIC_CLASSES, "accelerate.accelerator:Accelerator"),
        is_base_class=True,
        methods=("print",),
    ),
    replace(
        _METRIC_WRITER,
        name="tensorboard",
        packages=_TENSORBOARDS,
        classes=(
            "torch.utils.tensorboard.writer:SummaryWriter",
            "tensorboardX.writer:SummaryWriter",
        ),
        methods=(
            *("add_scalar", "add_scalars", "add_histogram", "add_text", "add_image", "add_images"),
            "flush",
        ),
        can_wait=True,
        closers=tuple(
            f"{package}.writer:{name}"
            for package in _TENSORBOARDS
            for name in ("SummaryWriter.close", "FileWriter.flush")
        ),
        time_keyword="walltime",
    ),
    replace(
        _METRIC_WRITER,
        name="wandb",
        packages=("wandb",),
        classes=("wandb.sdk.wandb_run:Run",),
        methods=("log",),
        state=("wandb.sdk.wandb_run:Run",),
    ),
    replace(
        _METRIC_WRITER,
        name="mlflow",
        packages=("mlflow",),
        functions=("mlflow.tracking.fluent:log_metric", "mlflow.tracking.fluent:log_metrics"),
    ),
    replace(
        _WRITER,
        name="torchmetrics",
        classes=_METRICS,
        methods=("update", "forward", "__call__"),
        trusts_overrides=True,  # a metric's contract is to change nothing but its own state
        untrusted=("torchmetrics.wrappers.bootstrapping:BootStrapper",),
        syncs_if="dist_sync_on_step",
        state=_METRICS,
    ),
    # A gauge that is set late would undo what eager code has set since.
    replace(_PROMETHEUS, classes=("prometheus_client.metrics:Gauge",), can_wait=False),
    _PROMETHEUS,
    replace(
        _METRIC_WRITER,
        name="opentelemetry",
        packages=("opentelemetry",),
        classes=(
            "opentelemetry.metrics._internal.instrument:Synchronous",
            "opentelemetry.trace.span:Span",
        ),
        methods=("add", "record", "set", "add_event"),
        factories=("opentelemetry.trace.propagation:get_current_span",),
        state=("opentelemetry.trace.span:Span",),
    ),
    Family(
        "recorder",
        packages=("compile_safe_log._recorder",),
        classes=("compile_safe_log._recorder:FlightRecorder",),
        methods=("record", "retire", "reset"),
        returns_none=False,
        result_fields=("id", "reset_epoch"),
        looks_at_caller=False,
        is_traceable=False,  # it reads clocks and writes files
    ),
    DEFERRED,
)


def rule_names() -> tuple[str, ...]:
    """Return what a rule can name without help from a function of the user's."""
    methods = (name for family in FAMILIES if family.is_logging for name in family.methods)
    families = (name for family in FAMILIES for name in (family.name, *family.other_names))
    return tuple(dict.fromkeys((*methods, *QUERIES, "getLogger", "getChild", *families)))
