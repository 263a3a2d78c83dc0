"""Calls in code that Dynamo traces as a subgraph."""

import logging

import pytest
import torch
from compile_support import (
    assert_deferred,
    assert_dropped,
    assert_faithful,
    journal,
    log,
    needs_seam,
    needs_torch,
    run,
)
from torch._higher_order_ops.while_loop import while_loop
from torch.utils.checkpoint import checkpoint

import compile_safe_log

BACKENDS = pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])


def trainable():
    return [(torch.tensor(values, requires_grad=True),) for values in ([1.0, 2.0], [-4.0, 1.0])]


def gradient(result):
    log.info("forward is over")
    loss, x = result
    return loss.detach(), torch.autograd.grad(loss, x)


def inline(function, *args, **_):
    return function(*args)


@BACKENDS
def test_nested_checkpoints_log_once_and_in_order(backend):
    def program(wrap):
        def inner(y):
            z = y * y
            log.info("inner %s of %s", z.detach(), z.shape)
            log.debug("off %s", z.sum())
            return z + 1

        def outer(y):
            log.info(f"outer {y.sum().item()}")
            return wrap(inner, y * 2, use_reentrant=False) * 3

        def step(x):
            text = f"{x.sum().item()}"
            y = wrap(outer, x, use_reentrant=False)
            log.info(text)
            return wrap(inner, y, use_reentrant=False).sum(), x

        return step

    options = {"eager": program(inline), "after": gradient, "backend": backend}
    assert_deferred(program(checkpoint), trainable, **options)
    assert_deferred(program(checkpoint), trainable, dynamic=True, **options)


def branching(choose):
    def high(x):
        log.info("high %s %d", x * 2, x.argmax().item())
        return x + 1

    def low(x):
        log.info(f"low {x.shape}")
        return choose(x.min() < -3, lowest, high, (x - 1,))

    def lowest(x):
        log.warning("lowest %s", x > 0)
        return x * 2

    def step(x):
        log.info("before")
        y = choose(x.sum() > 6, high, low, (x,))
        log.info("after")
        return y

    return step


def plain_if(test, if_true, if_false, operands):
    return if_true(*operands) if test else if_false(*operands)


@BACKENDS
@pytest.mark.parametrize(
    "dynamic", [False, pytest.param(True, marks=[needs_torch("2.9"), pytest.mark.slow])]
)
def test_cond_logs_the_branch_taken(backend, dynamic):
    def calls():
        return [(torch.tensor(values),) for values in ([5.0, 4.0], [1.0, 2.0], [-9.0, 1.0])]

    options = {"eager": branching(plain_if), "backend": backend, "dynamic": dynamic}
    assert_deferred(branching(torch.cond), calls, **options)
    assert_dropped(branching(torch.cond), calls, **options)


@needs_torch("2.9")
def test_cond_in_training_and_on_a_size():
    def program(choose):
        def wide(x):
            log.info("wide %.1f", x.sum().item())
            return x * 2

        def step(x):
            y = choose(x.sum() > 0, wide, lambda x: -x, (x,))
            return choose(x.shape[0] > 4, lambda y: -y, wide, (y,)).sum(), x

        return step

    options = {"eager": program(plain_if), "after": gradient, "backend": "aot_eager"}
    assert_deferred(program(torch.cond), trainable, dynamic=True, **options)


def test_cond_outside_compile_logs_the_branch_taken():
    assert run(branching(torch.cond)).messages == run(branching(plain_if)).messages


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        log.info("forward of %s", x.shape)
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        log.info("backward")
        log.info(f"{grad.sum().item()} {ctx.factor} %s", ctx.saved_tensors[0].detach())
        log.debug("off %s", grad)
        return grad * ctx.factor, None


@BACKENDS
def test_a_function_logs_in_its_backward_when_that_runs(backend):
    def step(x):
        log.info("before")
        return Double.apply(Double.apply(x + 1, 2), 3).sum(), x

    assert_deferred(step, trainable, after=gradient, backend=backend)


def test_a_backward_that_never_runs_logs_nothing():
    got = run(lambda x: Double.apply(x, 2), trainable, backend="aot_eager", fullgraph=True)
    assert got.messages == ["forward of torch.Size([2])", ""] * 2


class Clamp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        mask = x > 0
        log.info("kept %d of %s", mask.sum().item(), x.detach())
        ctx.save_for_backward(mask)
        return x * mask

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


@needs_seam("function_outputs")
@BACKENDS
def test_a_function_logs_tensors_in_its_forward(backend):
    assert_deferred(
        lambda x: (Clamp.apply(x * 2).sum(), x), trainable, after=gradient, backend=backend
    )


def test_a_functions_forward_is_right_on_every_release():
    assert_faithful(lambda x: (Clamp.apply(x * 2).sum(), x), trainable, after=gradient)


def region_options():
    yield {}
    if "reuse_hash_fn" in region_marker().__code__.co_varnames:
        yield {"reuse_hash_fn": lambda *args: 0}


def region_marker():
    return getattr(torch.compiler, "nested_compile_region", inline)


@needs_torch("2.9")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("options", list(region_options()))
def test_a_compile_region_logs_on_every_use(backend, options):
    loggers = [logging.getLogger(f"job.region{index}") for index in range(3)]
    loggers[1].setLevel(logging.DEBUG)

    class Layer(torch.nn.Module):
        def __init__(self, logger):
            super().__init__()
            self.logger = logger

        @region_marker()(**options) if options else region_marker()
        def forward(self, x):
            self.logger.debug("only one layer shows %s", x.detach())
            self.logger.info("%s", x.sum().item())
            return x * 2

    model = torch.nn.Sequential(*map(Layer, loggers))
    assert_deferred(lambda x: (model(x).sum(), x), trainable, after=gradient, backend=backend)


def test_hooks_generators_and_grad_modes():
    layer = torch.nn.Linear(3, 1)
    layer.register_forward_pre_hook(lambda module, args: log.info("%s", args[0].shape))
    layer.register_forward_hook(lambda module, args, y: log.info(f"{y.sum().item():.1f}"))

    def halves(x):
        for index in range(2):
            log.info("half %d", index)
            yield x / 2

    def step(x):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            total = sum(layer(half) for half in halves(x))
            log.info("%s", total)
        return total

    (assert_deferred if torch.__version__ >= "2.9" else assert_faithful)(step)


def test_a_hook_on_a_tensor_logs_in_the_backward_pass():
    def step(x):
        y = x * 2
        y.register_hook(lambda grad: log.info("gradient %s", grad))
        return y.square().sum(), x

    # Older releases break the graph at the hook, whatever it does.
    eager, got = (run(step, trainable, after=gradient, backend=b) for b in (None, "aot_eager"))
    assert got.entries == eager.entries


def test_vmap_defers_text_and_refuses_tensors():
    def text(row):
        log.info("a row of %s", row.shape)
        return row * 2

    def tensor(row):
        log.info("%s", row)
        return row * 2

    assert_deferred(lambda x: torch.vmap(text)(x))
    got = run(lambda x: torch.vmap(tensor)(x), backend="eager")
    assert any("under vmap" in decision.why for decision in got.decisions)
    assert_dropped(lambda x: torch.vmap(tensor)(x))


def looping(x):
    def body(count, total):
        log.info(f"turn {count.item()}")
        log.info("text")
        return count + 1, total * 2

    return while_loop(lambda count, _: count < 3, body, (torch.tensor(0), x))[1]


def scanning(x):
    from torch._higher_order_ops.scan import scan

    def combine(carry, item):
        log.info("%s", item)
        return carry + item, carry * item

    return scan(combine, torch.zeros(()), x)[1]


@pytest.mark.parametrize("step", [looping, pytest.param(scanning, marks=needs_torch("2.9"))])
def test_loops_are_refused_with_a_reason_and_can_be_dropped(step):
    with journal() as seen, pytest.raises(Exception, match=r"while_loop|scan") as caught:
        torch.compile(step, backend="eager", fullgraph=True)(torch.ones(3))
    assert seen.messages == []
    reasons = f"{caught.value} {caught.value.__cause__} {caught.value.__context__}"
    assert "left this call to PyTorch: it is under" in reasons

    compile_safe_log.install("drop")
    got = run(step, backend="aot_eager", fullgraph=True)
    assert got.messages == ["", ""]
    assert len(got.graphs) == 1
