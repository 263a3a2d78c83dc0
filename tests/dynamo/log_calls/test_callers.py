"""The ways to log that do not begin with a method of a global Logger."""

import functools
import io
import logging
import sys
import warnings

import pytest
import torch
from compile_support import (
    assert_deferred,
    assert_dropped,
    assert_faithful,
    journal,
    log,
    python,
    run,
)

import compile_safe_log

bound = log.warning
partial = functools.partial(log.log, logging.ERROR, extra={"kind": "partial"})
unbound = logging.Logger.info
by_level = {"info": log.info}
adapter = logging.LoggerAdapter(log, {"job": 7})
adapter_method = adapter.info


class Prefixed(logging.LoggerAdapter):
    def process(self, msg, kwargs):
        return f"<{msg}>", kwargs


nested_adapter = Prefixed(adapter, None)


def on_rank_zero(logger, *args, rank=0):
    if rank == 0:
        logger.info(*args, stacklevel=2)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: logging.warning("%s", x.sum().item()),
        lambda x: logging.log(logging.INFO, f"{x}"),
        lambda x: logging.getLogger().info("%s", x),
        lambda x: logging.getLogger("job.fetched").getChild("child").info("%s", x),
        lambda x: log.info("%s", logging.getLogger(name="job").name),
        lambda x: logging.root.info("%s", x),
        lambda x: bound("%s", x.sum().item()),
        lambda x: partial(f"{x.sum().item()}"),
        lambda x: functools.partial(log.info, "%s")(x),
        lambda x: unbound(log, "%s", x.sum().item()),
        lambda x: logging.Logger.error(log, "%s", x),
        lambda x: by_level["info"]("%s", x),
        lambda x: getattr(log, "warning".lower())("%s", x.sum().item()),
        lambda x: (log.info if x.dim() else log.error)("%s", x),
        lambda x: log._log(logging.DEBUG, "%s", (x,)),
        lambda x: log.info(*["%s", x], extra={"a b": 1}),
        lambda x: adapter.info("%s", x.sum().item()),
        lambda x: adapter_method("%s", x),
        lambda x: nested_adapter.isEnabledFor(logging.INFO) and nested_adapter.info("%s", x),
        lambda x: on_rank_zero(log, f"{x.sum().item()}"),
        lambda x: [on_rank_zero(adapter, f"{x.sum().item()}", rank=rank) for rank in (0, 1)],
    ],
)
def test_ways_to_reach_a_logger(write):
    def step(x):
        write(x)
        return x + 1

    assert_deferred(step)
    assert_dropped(step)


def test_a_fetched_logger_follows_its_level_and_survives_a_break():
    def step(x):
        logger = logging.getLogger("job.fetched")
        logger.debug("%s", x)
        if logger.level:
            logger.warning("it has a level")
        y = x + 1
        torch._dynamo.graph_break()
        logger.info("%s", y)
        return y * 2

    def calls():
        for level in (logging.NOTSET, logging.DEBUG, logging.ERROR):
            logging.getLogger("job.fetched").setLevel(level)
            yield (torch.ones(2),)

    assert_faithful(step, calls)


def test_a_helper_below_a_frame_that_dynamo_has_rewritten():
    """The rewritten code of `step` holds a dict among its constants, so it cannot be hashed."""

    @compile_safe_log.deferred
    def note(x):
        log.info("%s", x)

    def step(x):
        def inner(x):
            note(x)
            torch._dynamo.graph_break()
            return x

        return inner(x * 2) + 1

    assert_faithful(step)


def test_an_adapter_sees_the_exception_being_handled():
    def step(x):
        try:
            raise ValueError("no")
        except ValueError:
            nested_adapter.exception("failed")
        return x + 1

    (entry, _) = run(step, lambda: [(torch.ones(1),)], backend="eager", fullgraph=True).entries
    assert entry[1] == "<failed>"
    assert entry[-1][0] == "ValueError('no')"


@functools.cache
def warn_once(text):
    warnings.warn(text, stacklevel=2)


@functools.lru_cache(8)
def note_once(text):
    on_rank_zero(log, text)


class Announcer(torch.nn.Module):
    @functools.cache  # noqa: B019
    def announce(self):
        log.info("fused")

    def forward(self, x):
        self.announce()
        return x + 1


def test_cached_helpers_log_once():
    announcer = Announcer()

    def step(x):
        warn_once("old")
        note_once("new")
        note_once("new")
        return announcer(x)

    def reset():
        for function in (warn_once, note_once, Announcer.announce):
            function.cache_clear()

    assert assert_deferred(step, reset=reset).messages == ["old", "new", "fused", "", ""]


def test_a_cached_function_with_a_result_still_logs_once():
    @functools.cache
    def scale():
        log.info("chose 2")
        return 2

    assert_faithful(lambda x: (x + 1) * scale(), reset=scale.cache_clear, why="cached function")


def test_a_wrapper_around_the_private_log_has_eagers_origin():
    def info(*args):
        log._log(logging.INFO, "%s", args)

    def step(x):
        info(x)
        return x + 1

    assert_deferred(step)


def test_warnings_keep_their_category_and_origin():
    class OldWarning(DeprecationWarning):
        pass

    def helper(x):
        warnings.warn(f"{x.sum().item()}", OldWarning, 2)
        warnings.warn(message="by name", category=FutureWarning, stacklevel=3)
        warnings.warn(RuntimeWarning("an instance"), stacklevel=1)
        warnings.warn(OldWarning(f"{x.sum().item()}"), stacklevel=1)

    def step(x):
        helper(x)
        return x + 1

    assert_deferred(step)


def test_warning_filters_apply_by_place_and_module():
    def step(x):
        warnings.warn("shown once", stacklevel=1)
        warnings.warn("hidden", FutureWarning, stacklevel=1)
        return x + 1

    compiled = torch.compile(step, backend="eager", fullgraph=True)
    with journal() as seen:
        compiled(torch.ones(1))
        warnings.simplefilter("default")
        warnings.filterwarnings("ignore", category=FutureWarning, module=__name__)
        for _ in range(3):
            compiled(torch.ones(1))
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="shown once"):
            compiled(torch.ones(1))
    assert seen.messages == ["shown once", "hidden", "shown once"]


def printing(x):
    y = x + 1
    print("sum", y.sum().item(), sep=": ", end="!\n", file=sys.stdout, flush=True)
    return y * 2


def test_print_is_native_by_default():
    got = assert_faithful(printing, why="where a job hangs")
    assert got.breaks


def test_print_is_deferred_where_fullgraph_would_fail():
    assert run(printing, backend="eager", fullgraph=True).entries == run(printing).entries


def test_print_is_deferred_by_its_rule():
    compile_safe_log.install("print=defer")
    assert_deferred(printing)


def test_print_to_a_real_file():
    file = io.StringIO()

    def step(x):
        print(x, file=file)
        return x + 1

    torch.compile(step, backend="eager", fullgraph=True)(torch.ones(1))
    assert file.getvalue() == "tensor([1.])\n"


@compile_safe_log.deferred
def write_metric(name, value, *, step=0):
    print(name, value.item() if value.sum() > 0 else "none", step)


class Writer:
    @compile_safe_log.deferred
    def write(self, **values):
        print(values)

    @compile_safe_log.deferred
    @staticmethod
    def beep():
        print("beep")


def test_deferred_functions_and_methods():
    writer, wrapped = Writer(), compile_safe_log.deferred(functools.partial(print, "wrapped"))

    def step(x, number):
        write_metric("first", x[0], step=number)
        writer.write(total=x.sum().item(), text=f"{x}")
        writer.beep()
        wrapped(x)
        x.add_(1)
        return x * 2

    assert_deferred(step, lambda: [(torch.tensor([n - 3.0]), n) for n in range(10)])


def test_a_deferred_function_as_a_hook():
    @compile_safe_log.deferred
    def hook(module, inputs, output):
        print(type(module).__name__, output.tolist())

    layer = torch.nn.ReLU()
    layer.register_forward_hook(hook)
    assert_deferred(lambda x: layer(x) + 1)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_using_a_deferred_result_is_an_error(fullgraph):
    @compile_safe_log.deferred
    def measure(x):
        return x.sum()

    with pytest.raises(Exception, match=r"test_callers.py:\d+ uses the result of measure\(\)"):
        torch.compile(lambda x: x + measure(x), backend="eager", fullgraph=fullgraph)(torch.ones(1))


@pytest.mark.parametrize("wrong", ["name", Writer, lambda: (yield)])
def test_deferred_refuses_what_it_cannot_defer(wrong):
    with pytest.raises(TypeError, match=r"deferred\(\) got"):
        compile_safe_log.deferred(wrong)


def test_the_deepspeed_switch_drops_logging_only(monkeypatch):
    def step(x):
        log.error("logged")
        warnings.warn("warned", stacklevel=1)
        print("printed", end="")
        Writer.beep()
        return x + 1

    monkeypatch.setenv("DISABLE_LOGS_WHILE_COMPILING", "1")
    got = run(step, lambda: [(torch.ones(1),)], backend="eager", fullgraph=True)
    assert "".join(got.messages) == "warnedprintedbeep\n"


def test_loguru():
    logger = pytest.importorskip("loguru").logger
    logger.remove()
    layout = "{name} {function} {line} {level} {message} {extra}"
    logger.add(lambda text: sys.stdout.write(str(text)), format=layout)

    def helper(x):
        logger.opt(depth=1).warning("from my caller")

    def step(x):
        logger.success("{} {top:.1f}", x, top=x.max().item())
        logger.bind(total=x.sum().item()).debug(f"{x}")
        helper(x)
        return x + 1

    assert_deferred(step)
    assert assert_dropped(step).messages == ["", ""]


def test_structlog():
    structlog = pytest.importorskip("structlog")
    names = structlog.processors.CallsiteParameter
    origin = structlog.processors.CallsiteParameterAdder([names.FUNC_NAME, names.LINENO])
    structlog.configure(
        processors=[origin, structlog.processors.KeyValueRenderer(sort_keys=True)],
        logger_factory=lambda *_: structlog.WriteLogger(sys.stdout),
    )
    lazy = structlog.get_logger()

    def step(x):
        lazy.info("step", total=x.sum().item())
        lazy.bind(low=x.min()).warning("bound")
        structlog.get_logger().error("fetched")
        return x + 1

    try:
        assert_deferred(step)
        assert assert_dropped(step).messages == ["", ""]
    finally:
        structlog.reset_defaults()


def test_accelerate():
    accelerate = pytest.importorskip("accelerate")
    accelerate.PartialState(cpu=True)
    logger = accelerate.logging.get_logger("job.accelerate")

    def step(x):
        logger.info(f"{x.sum().item()}", main_process_only=True)
        logger.warning_once("once")
        return x + 1

    assert_deferred(step, reset=type(logger).warning_once.cache_clear)
    assert_dropped(step)


def test_tqdm():
    tqdm = pytest.importorskip("tqdm.auto").tqdm
    bar, write = tqdm(disable=True), tqdm.write

    def step(x):
        tqdm.write(f"{x.sum().item()}")
        bar.write(str(x))
        write("bound")
        return x + 1

    assert_deferred(step)


def test_no_library_is_imported_for_the_user(tmp_path):
    source = """
        import logging, sys, torch
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        before = set(sys.modules)
        import compile_safe_log
        torch.compile(lambda x: logging.error("%s", x) or x + 1, backend="eager")(torch.ones(1))
        libraries = {"loguru", "structlog", "accelerate", "tqdm", "transformers"}
        print(sorted(libraries & (set(sys.modules) - before)))
    """
    assert python(tmp_path, source).stdout == "[]\n"
