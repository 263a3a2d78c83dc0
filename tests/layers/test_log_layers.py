"""`log_layers` gives the numbers of hooks written by hand, however the model is run."""

import copy
import gc
import logging
import math
import types
import weakref

import pytest
import torch
from compile_support import needs_torch, python
from torch import nn
from torch.utils.checkpoint import checkpoint

import compile_safe_log
from compile_safe_log._dynamo.devices import stand_in

pytestmark = needs_torch("2.13")
NAMES = [f"blocks.{index}" for index in range(3)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        y = x + self.mlp(x)
        return {"mask": y > 0, "rest": (None, y)}


class Model(nn.Module):
    def __init__(self, call=lambda block, x: block(x)["rest"][1]):
        super().__init__()
        torch.manual_seed(0)
        self.call, self.first = call, nn.Linear(4, 4)
        self.blocks = nn.ModuleList(Block() for _ in NAMES)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = self.call(block, x)
        return x.square().sum()


@pytest.fixture
def records(monkeypatch):
    found, logger = [], logging.getLogger("compile_safe_log.layers")
    monkeypatch.setattr(logger, "handlers", [types.SimpleNamespace(level=0, handle=found.append)])
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=True):
        yield found


def compiled(model, how):
    for block in model.blocks if how == "blocks" else ():
        block.compile(backend="aot_eager")
    return torch.compile(model, backend="aot_eager") if how == "whole" else model


def train(model, steps, first=0):
    for step in range(first, first + steps):
        model(torch.full((2, 4), step + 1.0)).backward()


def by_hand(steps):
    model, rows, now = Model(), {}, []

    def keep(name, kind, step, x):
        numbers = x.mean(), x.square().mean().sqrt(), x.abs().max(), (~x.isfinite()).sum()
        rows[name, kind, step] = [number.item() for number in numbers]

    def hook(name, output):
        if (step := len(now) - 1) in steps:
            keep(name, "output", step, output)
            output.register_hook(lambda gradient: keep(name, "gradient", step, gradient))

    model.register_forward_pre_hook(lambda *_: now.append(1))
    for name, block in zip(NAMES, model.blocks, strict=True):
        block.register_forward_hook(lambda _, __, out, name=name: hook(name, out["rest"][1]))
    train(model, max(steps) + 1)
    return rows, [parameter.grad for parameter in model.parameters()]


def checkpointed(**options):
    return lambda block, x: checkpoint(lambda x: block(x)["rest"][1], x, **options)


@pytest.mark.parametrize(
    ("how", "call"),
    [
        *((how, ()) for how in ("eager", "whole", "blocks")),
        *((how, [checkpointed(use_reentrant=False)]) for how in ("eager", "whole", "blocks")),
        ("eager", [checkpointed(use_reentrant=True)]),
    ],
)
@pytest.mark.parametrize("nonfinite", [True, False])
def test_the_numbers_are_those_of_hooks_by_hand(records, how, call, nonfinite):
    model = Model(*call)
    compile_safe_log.log_layers(model, every=2, nonfinite=nonfinite)
    with compile_safe_log.count_graph_breaks() as report:
        train(compiled(model, how), 5)
    rows, gradients = by_hand((0, 2, 4))
    got = {(r.layer, r.kind, r.step): [r.mean, r.rms, r.absmax, r.nonfinite] for r in records}
    assert len(records) == len(rows)
    torch.testing.assert_close(got, rows, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], gradients)
    assert report.breaks == []
    assert report.graphs <= 1
    assert records[0].getMessage().startswith("step 0, blocks.0 output: mean ")


@pytest.mark.parametrize("how", ["eager", "whole"])
def test_under_autocast_they_are_taken_in_float32(records, how):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Identity())
    nn.init.constant_(model[0].weight, 300)
    compile_safe_log.log_layers(model, include="0")
    with torch.autocast("cpu", torch.float16):
        compiled(model, how)(torch.ones(1, 1))
    assert records[0].rms == 300  # its square is past the range of float16


@pytest.mark.parametrize("how", ["eager", "whole", "blocks"])
def test_one_warning_names_the_first_layer_and_another_follows_a_clean_step(records, how):
    model = Model()
    step, weight = compiled(model, how), model.blocks[1].mlp[0].bias.data
    compile_safe_log.log_layers(model, every=100, include="*.mlp")
    for value in (0, 0, math.nan, math.nan, 0, math.nan):
        weight[0] = value
        train(step, 1)
    alarms = [(r.layer, r.kind, r.step, r.nonfinite) for r in records if r.levelname == "WARNING"]
    assert alarms == [("blocks.1.mlp", "output", 2, 2), ("blocks.1.mlp", "output", 5, 2)]


@pytest.mark.parametrize("how", ["eager", "whole"])
def test_a_gradient_that_is_not_finite_is_named_at_the_last_layer(records, how):
    model = Model()
    compile_safe_log.log_layers(model)
    (compiled(model, how)(torch.ones(1, 4)) * math.inf).backward()
    (alarm,) = (r for r in records if r.levelname == "WARNING")
    assert (alarm.layer, alarm.kind) == ("blocks.2", "gradient")


def test_a_forward_pass_that_raises_still_names_the_layer(records):
    model = Model(lambda block, x: torch.multinomial(block(x)["rest"][1].exp(), 4).float())
    compile_safe_log.log_layers(model, every=100)
    with pytest.raises(RuntimeError):
        compiled(model, "whole")(torch.full((1, 4), math.nan))
    assert [r.layer for r in records if r.levelname == "WARNING"] == ["blocks.0"]


@pytest.mark.parametrize("how", ["whole", "blocks"])
def test_it_is_attached_to_one_block_of_a_running_job_and_removed(records, how):
    model = Model()
    train(step := compiled(model, how), 1)
    with compile_safe_log.log_layers(step, every=1, include=["blocks.1"], gradients=False):
        train(step, 2)
    train(step, 1)
    assert [(r.layer, r.step) for r in records] == [("blocks.1", 0), ("blocks.1", 1)]


@pytest.mark.parametrize("how", ["whole", "blocks"])
def test_a_step_reads_a_gpu_once_for_each_pass(records, how, monkeypatch):
    model, counter = Model(), stand_in.ReadCounter()
    compile_safe_log.log_layers(model, every=1)
    watcher = type(next(iter(model._forward_hooks.values())).args[0])
    report = watcher._report

    def counted(*arguments):
        with counter:
            report(*arguments)

    monkeypatch.setattr(watcher, "_report", counted)
    with stand_in.counting_reads("cpu") as reads:
        train(compiled(model, how), 1)
    assert counter.sizes == [48, 48]
    assert reads == []


def test_no_activation_is_kept_and_a_copy_of_the_model_logs_nothing(records):
    model, seen = Model(), []
    compile_safe_log.log_layers(model, every=1)
    model.blocks[0].register_forward_hook(lambda *a: seen.append(weakref.ref(a[2]["rest"][1])))
    train(model, 1)
    gc.collect()
    assert seen[0]() is None
    train(copy.deepcopy(model), 1)
    assert len(records) == 6


def test_writers_get_the_numbers_and_one_that_fails_ends_nothing(records, caplog):
    scalars, rows = [], []
    writers = [
        types.SimpleNamespace(add_scalar=lambda *scalar: scalars.append(scalar)),
        types.SimpleNamespace(log=lambda row, commit: rows.append(row)),
        types.SimpleNamespace(log=lambda row, commit: 1 / 0),
    ]
    model = Model()
    for writer in writers:
        compile_safe_log.log_layers(model, writer=writer, gradients=False)
    train(model, 2)
    assert ("output_rms/blocks.0", records[0].rms, 0) in scalars
    assert (len(scalars), rows[0]["output_rms/blocks.0"]) == (12, records[0].rms)
    assert sum("could not write" in message for message in caplog.messages) == 1


def test_the_picture_is_drawn_from_a_bounded_history(records, tmp_path):
    model = nn.Sequential(nn.Tanh(), nn.Tanh())
    handle = compile_safe_log.log_layers(model, every=1)
    with pytest.raises(ValueError, match="nothing to plot"):
        handle.plot(tmp_path / "layers.png")
    for step in range(600):
        model(torch.full((1,), math.nan if step == 599 else 1.0))
    handle.plot(tmp_path / "layers.png")
    pixels = pytest.importorskip("matplotlib.image").imread(tmp_path / "layers.png")
    assert pixels.shape[0] > 100
    assert list(handle._watcher.history) == list(range(88, 600))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": "mlp"}, r"include='mlp' matches no module.*blocks\.\*\.mlp"),
        ({"include": "*.mlp, attention"}, "include='attention' matches no module"),
        ({"include": 3}, "include has 3, which is no pattern"),
        ({"every": 0}, "every=0 is no number of steps"),
        ({"writer": "runs/1"}, "writer='runs/1' has no"),
    ],
)
def test_bad_arguments_are_refused_and_leave_no_hook(options, message):
    model = Model()
    with pytest.raises((ValueError, TypeError), match=message):
        compile_safe_log.log_layers(model, **options)
    assert not any(module._forward_hooks for module in model.modules())


def test_the_flag_applies_it_to_the_outermost_compiled_module(tmp_path):
    source = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model[0].compile(backend="eager")
        step = torch.compile(model, backend="eager")
        for _ in range(3):
            step(torch.ones(2))
    """
    launcher = "-m", "compile_safe_log", "run", "--log-layers"
    lines = python(tmp_path, source, launcher=(*launcher, "2")).stderr.splitlines()
    found = [line.partition(":")[0] for line in lines if line.startswith("step ")]
    assert found == [f"step {step}, {layer} output" for step in (0, 2) for layer in (0, 1)]
    refused = python(tmp_path, source, launcher=(*launcher, "often"), check=False)
    assert "--log-layers='often' is not a number of steps" in refused.stderr


def labels(records, kind):
    return [(r.layer, r.step) for r in records if r.kind == kind]


def test_blocks_of_many_widths_compile_as_often_as_without_it(records):
    model = nn.Sequential(*(Widen(n) for n in range(2, 12)))
    compile_safe_log.log_layers(model)
    for block in model:
        block.compile(backend="eager", fullgraph=True, dynamic=False)
    with (
        torch._dynamo.config.patch(recompile_limit=10),
        compile_safe_log.count_graph_breaks() as report,
    ):
        model(torch.ones(2))
    assert (report.graphs, len(records)) == (10, 10)


class Widen(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width + 1)

    def forward(self, x):
        return super().forward(x).tanh()


def test_a_layer_whose_size_depends_on_the_data_and_may_be_empty(records):
    expert = nn.Sequential(nn.Identity(), nn.Identity())
    compile_safe_log.log_layers(expert, every=1, include="0")
    step = torch.compile(lambda x: expert(x[x > 0]).sum(), backend="aot_eager", fullgraph=True)
    step(torch.tensor([1.0, 3.0, -1.0])), step(-torch.ones(3))
    assert [(r.mean, r.absmax, r.nonfinite) for r in records] == [(2, 3, 0), (0, 0, 0)]


@pytest.mark.parametrize("how", ["eager", "whole"])
@pytest.mark.parametrize("nonfinite", [True, False])
def test_steps_are_counted_where_the_model_itself_is_never_called(records, how, nonfinite):
    model = Model()
    compile_safe_log.log_layers(model, every=2, include="blocks", nonfinite=nonfinite)
    train(compiled(model.forward, how), 3)
    assert labels(records, "output") == [(name, step) for step in (0, 2) for name in NAMES]
    assert labels(records, "gradient") == [(name, step) for step in (0, 2) for name in NAMES[::-1]]


@pytest.mark.parametrize(
    ("how", "call"), [("whole", ()), ("eager", ()), ("eager", [checkpointed(use_reentrant=True)])]
)
def test_two_forward_passes_before_one_backward(records, how, call):
    model = Model(*call)
    compile_safe_log.log_layers(model, every=1, include="blocks.0")
    compiled(lambda x: model(x) + 0 * model(x), how)(torch.ones(4)).backward()
    assert [(r.step, r.absmax > 0) for r in records[2:]] == [(1, False), (0, True)]


def test_a_nested_backward_pass_does_not_overtake_the_outer_one(records):
    model = Model(checkpointed(use_reentrant=True))
    whole = nn.Sequential(model, nn.Tanh())
    compile_safe_log.log_layers(whole, every=1000, include="1, *.blocks.?")
    (whole(torch.ones(4)) * math.inf).backward()
    assert [r.layer for r in records if r.levelno == logging.WARNING] == ["1"]


@pytest.mark.parametrize(
    "use",
    [
        lambda model, x: torch.vmap(model)(x),
        lambda model, x: compiled(torch.vmap(torch.func.grad(model)), "whole")(x),
        lambda model, x: torch.export.export(model, (x,)).module()(x),
        lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
        lambda model, x: model.to("meta")(x.to("meta")).new_zeros(1, device="cpu"),
    ],
    ids=["vmap", "per-sample gradients", "export", "jacobian", "meta"],
)
def test_a_pass_whose_numbers_cannot_be_read_runs_unwatched(records, use):
    expected = use(Model(), torch.ones(2, 4))
    compile_safe_log.log_layers(model := Model(), every=1)
    torch.testing.assert_close(use(model, torch.ones(2, 4)), expected)
    assert labels(records, "gradient") == []


def test_a_backward_pass_that_is_traced_into_the_graph(records):
    compile_safe_log.log_layers(model := Model(), every=1)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        compiled(lambda x: model(x).backward(), "whole")(torch.ones(2, 4))
    assert labels(records, "output") == [(name, 0) for name in NAMES]
    assert labels(records, "gradient") == [(name, 0) for name in NAMES[::-1]]


def test_a_tensor_that_outlives_the_step_gathers_no_hooks(records):
    model, x = nn.Sequential(nn.Identity(), nn.Identity()), torch.ones(2, requires_grad=True)
    compile_safe_log.log_layers(model, every=1)
    model(x).sum().backward()
    assert (len(records), x._backward_hooks) == (2, None)


def test_blocks_that_are_compiled_one_by_one_are_told_apart(tmp_path):
    source = """
        import torch
        for block in [torch.nn.Sequential(torch.nn.Tanh()) for _ in range(2)]:
            block.compile(backend="eager")
            globals().setdefault("blocks", []).append(block)
        torch.nn.Sequential(*blocks)(torch.ones(2))
    """
    done = python(tmp_path, source, launcher=("-m", "compile_safe_log", "run", "--log-layers", "1"))
    assert "step 0, Sequential[1].0 output" in done.stderr
    assert "does not fit" not in done.stderr
