"""Reads of the device, with the CPU standing in for it."""

import logging
import math
import random
import re
import threading
import types
import weakref

import pytest
import torch
from compile_support import assert_deferred, journal, log, needs_seam, run

import compile_safe_log
from compile_safe_log._dynamo.devices import stand_in
from compile_safe_log._dynamo.devices.reads import BatchedReads, in_batches


@pytest.fixture
def reads(monkeypatch):
    # PyTorch then prints `device='cpu'`, as it prints `device='cuda:0'` on a GPU.
    monkeypatch.setattr(torch._C, "_get_default_device", lambda: "cuda")
    with stand_in.counting_reads("cpu") as sizes:
        yield sizes


def reads_of(step, x, reads, **options):
    """The size of each read in one step, whose records must be eager's."""
    assert_deferred(step, lambda: [(x.clone(),)], **options)
    return reads[len(reads) // 2 :]  # it has been compiled in two ways


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_one_transfer_serves_every_call(reads, backend):
    def step(x):
        for index in range(3):
            x = x + 1
            log.info("%s %r %.2f %d", x, x > 2, x.mean(), x.argmax())
            log.info(f"{index} {x.sum().item()} {x.half()} {x.max():.1f} {x.long().tolist()}")
            log.info("%s %s", float(x[0]), {"nested": [x.double()]})
        return x

    assert len(reads_of(step, torch.arange(3.0), reads, backend=backend)) == 1


def test_the_stand_in_counts_a_read_of_a_sparse_tensor():
    with stand_in.ReadCounter() as counter:
        torch.eye(2).to_sparse().cpu()
    assert counter.sizes == [16]


def test_the_text_names_the_device(reads):
    got = assert_deferred(lambda x: log.info("%s", x + 1) or x * 2)
    assert got.messages[0] == "tensor([2., 3., 5.], device='cpu')"


@needs_seam("branches")
@pytest.mark.parametrize(("start", "expected"), [(0.0, 1), (3.0, 2), (20.0, 4)])
def test_one_more_transfer_for_each_body_that_fires(reads, start, expected):
    def step(x):
        log.info("start")
        for _ in range(3):
            x = x + 1
            if x.min() < 0:
                log.error("negative %s", x)
            elif x.max() > 5 and torch.isfinite(x).all():
                log.warning("large %s %s", x, (x * 2).tolist())
        return x

    assert len(reads_of(step, torch.full((4,), start), reads)) == expected


def test_nothing_is_read_for_a_record_that_is_filtered_out(reads):
    log.addFilter(lambda record: False)
    got = run(lambda x: log.info("%s", x.sum()) or x + 1, backend="eager", fullgraph=True)
    assert got.decisions and reads == []


def test_only_the_corners_of_a_large_tensor_travel(reads):
    def step(x):
        log.info(f"{x + 1}")
        return x * 2

    assert reads_of(step, torch.randn(300, 2, 300), reads) == [7 * 2 * 7 * 4]


def test_a_large_tensor_that_is_listed_travels_with_the_rest(reads):
    def step(x):
        log.info("%s %s", (x + 1).tolist(), x.sum().item())
        return x * 2

    assert reads_of(step, torch.ones(2000), reads) == [2001 * 4]


@pytest.mark.parametrize("seed", range(3))
def test_any_tensor_prints_as_in_eager(reads, seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    dtypes = torch.bool, torch.int8, torch.int64, torch.bfloat16, torch.float64, torch.complex64
    try:
        for _ in range(25):
            torch.set_printoptions(
                threshold=pick.choice([0, 10, 1000, float("inf")]), edgeitems=pick.randrange(4)
            )
            shapes = ([pick.choice([0, 1, 2, 6, 7, 8, 13]) for _ in range(n)] for n in range(4))
            tensors = [
                (torch.randn(shape) * 10 ** pick.randrange(3)).to(pick.choice(dtypes))
                for shape in shapes
            ]
            tensors += [tensors[2].t(), tensors[3].conj(), torch.tensor([1.5, 2.5, 3.5])[::2]]
            expected = [(repr(t), f"{t}") for t in tensors]
            with BatchedReads(in_batches(tensors, [(n, [0], False) for n in range(len(tensors))])):
                assert [(repr(t), f"{t}") for t in tensors] == expected
    finally:
        torch.set_printoptions(profile="default")


def test_a_deferred_function_gets_a_plain_tensor_and_sees_its_own_writes(reads):
    @compile_safe_log.deferred
    def write(tensor, other):
        before = tensor.tolist(), tensor.cpu().add_(5).tolist(), tensor.tolist()
        tensor[:1].zero_()
        torch.add(other, 1, out=other.detach())
        log.info("%s %s %s %s", type(tensor), before, tensor, other)

    def step(x):
        write(x + 1, x + 2)
        return x * 2

    expected, got = run(step), run(step, backend="eager", fullgraph=True)
    assert got.messages[0].endswith(expected.messages[0].rpartition(") tensor")[2])
    assert "<class 'torch.Tensor'> ([2.0, 3.0, 5.0], [7.0, 8.0, 10.0], [2.0," in got.messages[0]
    assert "tensor([0., 3., 5.]" in got.messages[0]


def unseen_write(tensor):
    """As a process group's `allreduce` does, it tells no mode and counts no version."""
    with torch._C.DisableTorchFunction():
        tensor.data.zero_()


def in_a_thread(tensor):
    thread = threading.Thread(target=tensor.zero_)
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    "change",
    [
        in_a_thread,
        unseen_write,
        lambda tensor: tensor.set_(torch.zeros(2)),
        lambda tensor: torch.nn.Parameter(tensor).data.zero_(),
        lambda tensor: tensor.as_subclass(torch.Tensor).zero_(),
        lambda tensor: torch.from_dlpack(torch.to_dlpack(tensor)).zero_(),
    ],
)
def test_a_deferred_function_sees_a_write_by_another_route(reads, change):
    @compile_safe_log.deferred
    def write(tensor):
        before = tensor.tolist()
        change(tensor)
        log.info("%s %s", before, f"{tensor.tolist()} {tensor}")

    assert_deferred(lambda x: write(x + 1) or x * 2)


def test_a_subclass_is_asked_nothing_that_the_program_does_not_ask(reads):
    lazy = torch.nn.UninitializedParameter()  # it refuses all but a few methods
    with BatchedReads(in_batches([torch.ones(2)], [(0, [0], False)])):
        assert lazy.double().dtype is torch.float64


def test_a_handler_that_asks_about_its_tensors_shares_one_transfer(reads):
    seen = []

    def ask(record):
        for tensor in record.args:
            if tensor.nelement() > 1 and not tensor.is_complex() and tensor.stride():
                seen.append(tensor.detach().cpu().stride())
        return True

    log.addFilter(ask)
    assert (
        len(
            reads_of(
                lambda x: log.info("%s %s", x + 1, x.t() + 2) or x * 2, torch.ones(2, 3), reads
            )
        )
        == 1
    )
    assert seen[-2:] == seen[:2] == [(3, 1), (1, 3)]


def test_a_deferred_function_may_call_compiled_code(reads):
    double = torch.compile(lambda x: x * 2, backend="eager", fullgraph=True)
    seen = []
    write = compile_safe_log.deferred(lambda tensor: seen.append(double(tensor).tolist()))
    with BatchedReads(in_batches([x := torch.ones(2)], [(0, [0], False)])):
        write(x)
    assert seen == [[2.0, 2.0]]


def test_a_kept_error_keeps_no_tensor_of_the_plan(reads):
    watched = []
    watch = compile_safe_log.deferred(lambda tensor: watched.append(weakref.ref(tensor)))

    def step(x):
        watch(x + 1)
        log.info("%d", int(x.sum() * math.nan))
        return x * 2

    with pytest.raises(ValueError, match="NaN") as kept:
        torch.compile(step, backend="eager", fullgraph=True)(torch.ones(2))
    assert kept.tb and watched[0]() is None


class Counted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))
        self.settings = types.SimpleNamespace(scale=torch.tensor(2.0))

    def forward(self, x):
        log.info("plain")
        if self.steps % 2 == 0:
            log.info("mean %s", x.mean())
        log.info("%s", self.settings)
        self.steps += 1
        return x + 1


@needs_seam("branches")
def test_under_capture_nothing_is_read_and_the_calls_are_named_once(reads, caplog):
    model = Counted()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with journal() as seen:
        for _ in range(2):
            compiled(torch.ones(2))
    assert len(seen.messages) == 5

    reads.clear()
    versions = torch._dynamo.eval_frame._debug_get_cache_entry_list(Counted.forward)
    assert not any("same outcome" in str(version.guard_manager) for version in versions)
    with journal() as seen, stand_in.capturing():
        results = [compiled(torch.ones(2)).tolist() for _ in range(2)]
    assert (reads, results, int(model.steps)) == ([], [[2.0, 2.0]] * 2, 4)
    assert seen.messages == ["plain"] * 2
    (warning,) = (r for r in caplog.records if r.name == "compile_safe_log")
    assert warning.levelno == logging.WARNING
    assert len(re.findall(r"test_reads.py:\d+: Logger.info", warning.message)) >= 2


@needs_seam("backward")
def test_a_call_in_a_backward_pass(reads):
    class Logged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            log.info("%s %s", gradient, gradient.sum().item())
            return gradient * 2

    compiled = torch.compile(lambda x: Logged.apply(x).sum(), backend="aot_eager", fullgraph=True)
    with journal() as seen:
        compiled(torch.ones(2, requires_grad=True)).backward()
        assert (seen.messages, len(reads)) == (["tensor([1., 1.], device='cpu') 2.0"], 1)
        with stand_in.capturing():
            compiled(torch.ones(2, requires_grad=True)).backward()
    assert (len(seen.messages), len(reads)) == (1, 1)
