"""Ways to compile a training step in one process."""

import gc
import logging
import tracemalloc
import weakref

import pytest
import torch
from compile_support import assert_deferred, journal, log
from torch._dynamo.testing import CompileCounterWithBackend


class Layer(torch.nn.Module):
    def __init__(self, index):
        super().__init__()
        self.name, self.linear = f"layer {index}", torch.nn.Linear(4, 4)
        self.logger = logging.getLogger(f"job.layer{index}")

    def forward(self, x):
        y = self.linear(x).tanh()
        self.logger.info(f"{self.name}: {y.shape[0]} rows, mean {y.mean().item():.3f}")
        return y


def train(prepare=lambda model: model, backward=torch.Tensor.backward, depth=10):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*map(Layer, range(depth)))
    model = prepare(layers)
    with journal() as seen:
        for rows in range(2, 6):
            backward(model(torch.randn(rows, 4)).sum())
    return seen.entries, [parameter.grad for parameter in layers.parameters()]


def assert_same_training(got, expected):
    assert got[0] == expected[0] != []
    torch.testing.assert_close(got[1], expected[1])


def test_layers_that_are_compiled_one_by_one_share_their_graphs():
    counter = CompileCounterWithBackend("aot_eager")

    def prepare(layers):
        for layer in layers:
            layer.compile(backend=counter, fullgraph=True, dynamic=True)
        return layers

    assert_same_training(train(prepare), train())
    assert counter.frame_count == 2  # the first layer's input needs no gradient


class Noted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        log.info(f"gradient {grad.sum().item():.3f}")
        return grad


@pytest.mark.parametrize("compiles_forward", [False, True])
def test_compiled_autograd(compiles_forward):
    def noted(layers):
        return lambda x: Noted.apply(layers(x))

    def prepare(layers):
        model = noted(layers)
        return (
            torch.compile(model, backend="aot_eager", fullgraph=True) if compiles_forward else model
        )

    def backward(loss):
        compiler = torch.compile(backend="aot_eager", fullgraph=True)
        with torch._dynamo.compiled_autograd._enable(compiler):
            loss.backward()

    assert_same_training(train(prepare, backward, depth=1), train(noted, depth=1))


def test_logged_tensors_hold_no_autograd_graph_and_are_freed_after_the_step():
    class Watch(logging.Handler):
        def emit(self, record):
            self.requires_grad = record.args[0].requires_grad
            self.tensor = weakref.ref(record.args[0])

    def step(x):
        log.info("%s", x * 2)
        return x.sum()

    watch = Watch()
    log.addHandler(watch)
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    x = torch.ones(3, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "propagate", False)  # pytest keeps the records that reach it
        compiled(x)
        gc.disable()
        try:
            loss = compiled(x)
            assert watch.tensor() is None
        finally:
            gc.enable()
    assert loss.requires_grad
    assert not watch.requires_grad


def test_memory_is_flat_over_ten_thousand_steps(monkeypatch):
    class Count(logging.Handler):
        count = 0

        def emit(self, record):
            self.count += bool(record.getMessage())

    def step(x, number):
        log.info(f"step {number} %.1f", x.sum())
        return x + 1

    def usage_after(steps):
        for number in steps:
            compiled(x, number)
        gc.collect()
        tensors = sum(type(item) is torch.Tensor for item in gc.get_objects())
        return tracemalloc.get_traced_memory()[0], tensors

    handler, x = Count(), torch.ones(4)
    log.addHandler(handler)
    monkeypatch.setattr(log, "propagate", False)
    compiled = torch.compile(step, backend="eager", fullgraph=True)
    compiled(x, 0)
    tracemalloc.start()
    try:
        before, after = usage_after(range(100)), usage_after(range(100, 10_100))
    finally:
        tracemalloc.stop()
    assert handler.count == 10_101
    assert after[0] - before[0] < 50_000  # a pointer kept for each step would be 80,000 bytes
    assert after[1] == before[1]


def test_inference_mode():
    def step(x):
        log.info("%s %s", x, f"{x.sum().item()}")
        x.add_(1)
        return x * 2

    with torch.inference_mode():
        assert_deferred(step, backend="aot_eager")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_kept_records_survive_cuda_graph_replays():
    def step(x):
        y = x * 2
        log.info("%s %s", y, y.sum().item())
        return y + 1

    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)
    with journal() as seen:
        for number in range(6):
            torch.compiler.cudagraph_mark_step_begin()
            compiled(torch.full((2,), float(number), device="cuda"))
    kept = [(record.args[0].tolist(), record.args[1]) for record in seen.records]
    assert kept == [([2.0 * n] * 2, 4.0 * n) for n in range(6)]
