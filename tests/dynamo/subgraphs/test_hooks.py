"""Log calls in gradient hooks, which run when the gradient is computed."""

import contextlib
import gc
import types
import weakref

import pytest
import torch
from compile_support import assert_same_results, journal, log, needs_torch, run
from torch.utils.checkpoint import checkpoint

import compile_safe_log

traces_hooks = needs_torch("2.13")
HELD = types.SimpleNamespace()


def batches():
    return [(torch.tensor([1.0, 2.0, n - 1.0], requires_grad=True), n) for n in range(5)]


def assert_logs_in_backward(step, *, graphs=1, backend="aot_eager", before=int):
    given = []

    def calls():
        for x, n in batches():
            before(n)
            given.append(x)
            yield x, n

    def backward(loss):
        log.info("the forward is over")
        loss.backward()
        return given.pop().grad

    expected = run(step, calls, after=backward)
    assert set(expected.messages) - {"", "the forward is over"}
    got = run(step, calls, after=backward, backend=backend, fullgraph=True)
    assert got.entries == expected.entries
    assert_same_results(got, expected)
    assert 1 <= len(got.graphs) <= graphs


def two_hooks(x, n):
    y = x * 3
    y.register_hook(lambda grad: log.info("first %s, at %s", grad.abs().max(), x.detach().sum()))
    z = y * y

    def halve(grad):
        log.info(f"second {grad.sum().item():.1f}")
        return grad / 2

    z.register_hook(halve)
    log.info("forward")
    return (z * x).sum()


@traces_hooks
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_hooks_log_in_the_order_of_the_gradients(backend):
    assert_logs_in_backward(two_hooks, backend=backend)


@traces_hooks
def test_a_hook_that_logs_only_bad_gradients():
    def check(grad):
        if not grad.isfinite().all():
            log.warning("bad gradient")
        if grad.max() > 0.6:
            log.warning("large gradient %.2f", grad.max())

    def step(x, n):
        y = x + 0
        y.register_hook(check)
        return y.sqrt().sum()

    assert_logs_in_backward(step)


@traces_hooks
def test_a_hook_that_does_not_look_at_its_gradient():
    def step(x, n):
        y = x * 2
        y.register_hook(lambda _: log.info("reached"))
        return y.square().sum()

    assert_logs_in_backward(step)


@traces_hooks
def test_a_step_number_in_a_hook_does_not_recompile_every_step():
    job = types.SimpleNamespace()

    def step(x, n):
        y = x * 2
        y.register_hook(lambda grad: log.info("step %d, %d: %s", n, job.step, grad.sum()))
        return y.square().sum()

    assert_logs_in_backward(step, graphs=2, before=lambda n: setattr(job, "step", n + 10))


@traces_hooks
def test_a_hook_under_checkpoint_logs_once():
    def block(x):
        y = x.sin()
        y.register_hook(lambda grad: log.info("%.3f", grad.sum()))
        return y.square()

    assert_logs_in_backward(lambda x, n: checkpoint(block, x, use_reentrant=False).sum())


@traces_hooks
def test_a_hook_whose_line_is_dropped_still_changes_the_gradient():
    def gradient(loss):
        return torch.autograd.grad(loss, calls[0][0])

    calls = batches()[:1]
    expected = run(two_hooks, lambda: calls, after=gradient)
    compile_safe_log.install("drop")
    got = run(two_hooks, lambda: calls, after=gradient, backend="aot_eager", fullgraph=True)
    assert_same_results(got, expected)
    assert got.messages == [""]


@needs_torch("2.9")
def test_an_object_that_a_hook_logs_is_still_changed_afterwards():
    def step(x, n):
        y = x * 2
        y.register_hook(lambda grad: log.info("%s", HELD.stats["name"]))
        HELD.stats["calls"] += 1
        return y.sum()

    HELD.stats = {"name": "first", "calls": 0}
    got = run(step, batches, backend="aot_eager", after=torch.Tensor.backward)
    assert HELD.stats["calls"] == got.messages.count("first") == 5


def test_hooks_on_an_input():
    def step(x, n):
        x.register_hook(lambda grad: log.info("step %d: %s", n, grad.sum()))
        x.register_post_accumulate_grad_hook(lambda p: log.info(f"total {p.grad.sum()}"))
        return x.square().sum()

    assert_logs_in_backward(step, graphs=2)


@needs_torch("2.9")
def test_every_kind_of_hook_under_compiled_autograd():
    def report(module, inputs, outputs):
        if outputs[0].sum() > 4:
            log.info("module %s", outputs[0].sum())

    layer = torch.nn.Linear(3, 3)
    torch.nn.init.ones_(layer.weight), torch.nn.init.zeros_(layer.bias)
    layer.register_full_backward_hook(report)
    layer.weight.register_post_accumulate_grad_hook(lambda p: log.info("weight %s", p.grad.sum()))

    def forward(x):
        y = x * 2
        y.register_hook(lambda grad: log.info(f"tensor {grad.sum().item()}") or grad)
        return (layer(y) * x).sum()

    compiled = torch.compile(forward, backend="aot_eager", fullgraph=True)
    compiler = torch.compile(backend="aot_eager", fullgraph=True)

    def step(x, n):
        with torch._dynamo.compiled_autograd._enable(compiler):
            compiled(x).backward()
        return x.grad

    expected = run(lambda x, n: forward(x).backward() or x.grad, batches, reset=layer.zero_grad)
    got = run(step, batches, reset=layer.zero_grad)
    assert (sorted(got.entries), got.breaks) == (sorted(expected.entries), [])
    assert_same_results(got, expected)


class Block(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, x):
        y = x.tanh()
        y.register_hook(lambda grad: log.info("%s: %.3f", self.name, grad.norm()))
        return x + y


@traces_hooks
@pytest.mark.parametrize("offloads", [False, True])
def test_hooks_that_name_their_blocks_share_one_graph(offloads):
    blocks = [Block(f"layers.{index}") for index in range(12)]
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")

    def messages(blocks):
        x = torch.ones(3, requires_grad=True)
        copying = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy)
        with journal() as seen:
            with copying if offloads else contextlib.nullcontext():
                for block in blocks:
                    x = block(x)
            x.sum().backward()
        return seen.messages

    compiled = [torch.compile(block, backend=counter, fullgraph=True) for block in blocks]
    assert messages(compiled) == messages(blocks)
    assert counter.frame_count == 1


@traces_hooks
def test_what_a_hook_logs_does_not_outlive_a_reset():
    def step(x, thing):
        y = x * 2
        y.register_hook(lambda grad: log.debug("%s", thing))
        return y.sum()

    kept = weakref.ref(thing := Block("thing"))
    torch.compile(step, backend="aot_eager", fullgraph=True)(batches()[0][0], thing).backward()
    del thing
    torch.compiler.reset()
    gc.collect(), gc.collect()
    assert kept() is None


def test_a_class_that_was_traced_does_not_outlive_a_reset():
    class Noted(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: log.info("%s", grad) or grad * 2)

    def train(function):
        step = torch.compile(lambda x: function.apply(x).sum(), backend="aot_eager")
        step(torch.ones(2, requires_grad=True)).backward()

    kept = weakref.ref(Noted)
    train(Noted)
    del Noted
    torch.compiler.reset()
    gc.collect(), gc.collect()
    assert kept() is None


@needs_torch("2.13")
def test_a_write_to_an_object_is_read_back_after_a_hook_that_logs():
    box = Block("first")

    def step(x):
        for scale in (2, 3):
            box.scale = scale
            x = x * box.scale
            x.register_hook(lambda grad: log.info("%s", grad))
        return x

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    assert compiled(torch.ones(1, requires_grad=True)).item() == 6
