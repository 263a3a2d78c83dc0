"""What the package adds to a graph that runs on a GPU, seen on fake CUDA tensors."""

import pytest
import torch
import torch.utils.checkpoint
from compile_support import journal, log, needs_torch, python
from torch._subclasses import FakeTensorMode

from compile_safe_log._dynamo.devices import hardware, stand_in


class Inspected(BaseException):
    pass


def devices_in(step, *arguments):
    """The device of each tensor in the graph and its subgraphs, which are not run."""
    found = set()

    def stop(*_):
        raise Inspected

    def backend(module, _):
        for part in module.modules():
            fakes = (node.meta.get("example_value") for node in part.graph.nodes)
            found.update(fake.device.type for fake in fakes if isinstance(fake, torch.Tensor))
        return stop

    with FakeTensorMode(allow_non_fake_inputs=True):
        x = torch.ones(4, device="cuda")
    with pytest.raises(Inspected):
        torch.compile(step, backend=backend, fullgraph=True, dynamic=True)(x, *arguments)
    return found


def test_a_number_leaves_a_subgraph_on_the_device():
    def body(x):
        log.info("length %d", x.shape[0])
        return x.sin()

    def step(x):
        return torch.utils.checkpoint.checkpoint(body, x, use_reentrant=False)

    assert devices_in(step) == {"cuda"}


def test_a_test_on_a_size_leaves_on_the_device():
    def step(x):
        return torch.cond(x.shape[0] > 3, lambda x: log.info("long") or x + 1, torch.neg, (x,))

    assert devices_in(step) == {"cuda"}


def test_inputs_on_the_cpu_stay_out_of_the_graph():
    numpy = pytest.importorskip("numpy")

    def step(x, *on_host):
        log.info("%s %s %s %s %s", x.sum(), x.shape[0], *on_host)
        return x + 1

    assert devices_in(step, torch.tensor(3), numpy.ones(2), 0.5) == {"cuda"}


def test_a_cpu_input_is_still_logged_as_it_was(monkeypatch):
    monkeypatch.setattr(hardware, "is_gpu", lambda device: device.type == "meta")

    def step(x, kept, changed):
        log.info("%s %s", kept, changed)
        changed.add_(1)
        return x + 1

    kept, changed = torch.tensor(1), torch.tensor(2)
    with journal() as seen:
        torch.compile(step, backend="eager", fullgraph=True)(
            torch.ones(2, device="meta"), kept, changed
        )
    kept.add_(10)
    assert seen.records[0].getMessage() == "tensor(1) tensor(2)"


@needs_torch("2.13")
def test_a_tensor_on_a_side_stream_is_logged_in_its_place():
    side = torch.Stream("cpu")

    def step(x):
        with side:
            x = x + 1
            log.info("%s", x)
        return x * 2

    with stand_in.counting_reads("cpu"), pytest.raises(Exception, match="on a side stream"):
        torch.compile(step, backend="eager", fullgraph=True)(torch.ones(2))


def test_saved_code_can_import_its_entry_before_dynamo(tmp_path):
    source = """
        from compile_safe_log._dynamo import entry
        from compile_safe_log._dynamo.seams.activation import seam_states
        print(next(iter(seam_states())).active)
    """
    assert python(tmp_path, source).stdout == "True\n"


@pytest.mark.parametrize("method", ["info", "debug"])
@pytest.mark.parametrize(
    "value",
    [
        lambda x: x.numel() * 4 / 1e6,
        lambda x: f"{float(x.shape[0]) ** 0.5 + 1:.2f}",
    ],
)
def test_a_float_that_is_made_from_sizes_adds_no_node_on_the_cpu(method, value):
    def step(x):
        getattr(log, method)("%s", value(x))
        return x + 1

    log.setLevel("INFO")
    assert devices_in(step) == {"cuda"}
    with journal() as seen:
        torch.compile(step, backend="eager", fullgraph=True, dynamic=True)(torch.ones(9))
    assert seen.messages == [str(value(torch.ones(9)))] * (method == "info")


def test_a_copy_to_the_cpu_is_made_after_the_graph():
    def step(x):
        log.info("%s %s", x.sum().to("cpu"), x.to(device=torch.device("cpu"), dtype=torch.half))
        return x + 1

    assert devices_in(step) == {"cuda"}


def test_any_accelerator_counts_as_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    found = [hardware.is_gpu(torch.device(kind)) for kind in ("xpu", "cuda", "cpu", "meta")]
    assert found == [True, True, False, False]
