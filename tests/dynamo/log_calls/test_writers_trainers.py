"""Lightning, Fabric and accelerate, against the real libraries."""

import logging
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch
from compile_support import assert_deferred, assert_faithful, journal, log, needs_torch, python

import compile_safe_log

lightning = pytest.importorskip("lightning")
utilities = pytest.importorskip("lightning.pytorch.utilities.rank_zero")

EXAMPLE = Path(__file__).parents[3] / "examples" / "lightning_metrics.py"
QUIET = dict.fromkeys(
    ("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


def steps():
    return [(torch.tensor([1.0, 2.0, 4.0]) * (n - 1), n) for n in range(4)]


class Collector(lightning.pytorch.loggers.Logger):
    name, version = "collector", 0

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def log_hyperparams(self, *_):
        pass


class Net(lightning.LightningModule):
    def __init__(self, report):
        super().__init__()
        self.layer, self.report = torch.nn.Linear(3, 1), report
        self.peak = pytest.importorskip("torchmetrics").MaxMetric(nan_strategy="disable")

    def loss(self, batch):
        loss = self.layer(batch).square().mean()
        return loss * (self.report(self, loss) or 1)

    def training_step(self, batch):
        return self.step(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(report, is_compiled, kind=Net):
    torch.manual_seed(0)
    net, logger = kind(report), Collector()
    net.step = torch.compile(net.loss, backend="eager", dynamic=True) if is_compiled else net.loss
    trainer = lightning.Trainer(
        max_epochs=1, accelerator="cpu", logger=logger, log_every_n_steps=1, **QUIET
    )
    # The last batch is smaller, so the mean of the epoch depends on the sizes that are inferred.
    data = torch.utils.data.DataLoader(torch.randn(11, 3), batch_size=4)
    with compile_safe_log.count_graph_breaks() as counted, journal() as seen:
        trainer.fit(net, data)
    printed = [entry for entry in seen.entries if entry[0] == "print"]
    return (logger.rows, printed, net.layer.weight.tolist()), counted


def assert_as_eager(report, why="", kind=Net):
    expected, _ = fit(report, False, kind)
    got, counted = fit(report, True, kind)
    assert got == expected
    assert expected[0]
    if why:
        assert any(why in item.why for item in counted.breaks), counted
    else:
        assert not counted.breaks, counted
        assert not counted.recompilations, counted
        assert counted.deferred


@pytest.mark.parametrize("mode", ["", "drop,log=drop,logging=drop,logger:root=drop"])
def test_lightning_gets_eagers_metrics(mode):
    def report(net, loss):
        net.log("loss", loss, on_epoch=True, sync_dist=True)
        net.log_dict({"twice": loss * 2, "number": loss.item()}, reduce_fx=torch.max, on_epoch=True)
        net.print(f"loss {loss:.3f}")
        if loss > 0.3:
            net.log("high", loss)

    compile_safe_log.install(mode)
    assert_as_eager(report)


def test_an_override_of_log_is_traced_and_no_rule_for_logging_drops_it():
    class Prefixing(Net):
        def log(self, name, value):
            super().log(f"train/{name}", value + 1)

    compile_safe_log.install("log=drop")
    assert_as_eager(lambda net, loss: net.log("loss", loss), kind=Prefixing)


def test_lightning_metrics_are_dropped_by_their_own_rule():
    compile_safe_log.install("metric_writers=drop")
    (rows, *_), counted = fit(lambda net, loss: net.log("loss", loss), True)
    assert (rows, len(counted.breaks)) == ([], 0)


def read_back(net, loss):
    net.log("loss", loss)
    return net.trainer.callback_metrics["loss"].item()


def test_lightning_logs_a_metric_object():
    def report(net, loss):
        net.peak(loss)
        net.log_dict({"peak": net.peak}, on_epoch=True)

    assert_as_eager(report)


@pytest.mark.parametrize(
    ("report", "why"),
    [
        (read_back, "goes on to read"),
        (lambda net, loss: net.log("loss", loss, enable_graph=True), "autograd graph"),
    ],
)
@pytest.mark.slow
def test_lightning_calls_that_stay_native(report, why):
    assert_as_eager(report, why)


@needs_torch("2.13")
def test_rank_zero_functions_and_the_warning_cache():
    held = types.SimpleNamespace()

    def step(x, n):
        utilities.rank_zero_info(f"sum {x.sum()}")
        utilities.rank_zero_debug("off")
        utilities.rank_zero_warn(f"step {n}")
        utilities.rank_zero_deprecation("old")
        held.cache.warn("once")
        held.cache.info(f"sign {x.sum().sign()}")
        return x + 1

    def reset():
        held.cache = utilities.WarningCache()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(utilities.rank_zero_module, "log", log)
        assert "once" in assert_deferred(step, steps, reset=reset).messages


def test_a_module_that_is_logged_is_still_searched_for_tensors_that_change():
    class Counting(lightning.LightningModule):
        def __repr__(self):
            return f"count {self.count}"

    net = Counting()

    def step(x, n):
        log.info("%s", net)
        return x + net.count.add_(1)

    def reset():
        net.count = torch.zeros(())

    assert_faithful(step, steps, reset=reset, why="changes later")


def test_fabric():
    logger = Collector()
    fabric = lightning.Fabric(accelerator="cpu", loggers=logger)

    def step(x, n):
        fabric.log("sum", x.sum(), step=n)
        fabric.log_dict({"peak": x.max(), "low": x.min().item()}, n)
        fabric.print("step", n)
        return x + 1

    compile_safe_log.install("drop")
    assert_deferred(step, steps, reset=logger.rows.clear, after=lambda _: repr(logger.rows))
    assert len(logger.rows) == 8


def test_lightnings_own_loggers(tmp_path):
    logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
    rows = logger.experiment.metrics

    def step(x, n):
        logger.log_metrics({"sum": x.sum()}, step=n)
        log.info("logged")
        return x + 1

    assert_deferred(step, steps, reset=rows.clear, after=lambda _: repr(rows))
    assert len(rows) == 4


def test_accelerate():
    accelerate, rows = pytest.importorskip("accelerate"), []

    class Tracker(accelerate.tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "rows", False, None

        def log(self, values, step):
            rows.append((step, values))

    accelerator = accelerate.Accelerator(cpu=True, log_with=Tracker())
    accelerator.init_trackers("job")
    bound = accelerator.log

    def step(x, n):
        accelerator.log({"sum": x.sum().item()}, step=n)
        bound({"peak": x.max()}, n)
        accelerator.print("step", n)
        return x + 1

    compile_safe_log.install("drop,accelerate=drop,log=drop")
    try:
        assert_deferred(step, steps, reset=rows.clear, after=lambda _: repr(rows))
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert len(rows) == 8


def test_the_example_trains_as_one_graph_and_writes_eagers_numbers(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logging.getLogger("tensorboard").disabled = True
    train = runpy.run_path(str(EXAMPLE))["train"]

    def scalars(name):
        events = reader.EventAccumulator(str(tmp_path / name)).Reload()
        tags = events.Tags()["scalars"]
        return {(tag, e.step): e.value for tag in tags for e in events.Scalars(tag)}

    with journal() as eager:
        train(tmp_path / "eager", backend=None)
    with compile_safe_log.count_graph_breaks() as counted, journal() as compiled:
        train(tmp_path / "compiled", backend="aot_eager")
    assert (counted.graphs, len(counted.breaks)) == (1, 0), counted
    assert scalars("compiled") == pytest.approx(scalars("eager"), nan_ok=True)
    assert {tag for tag, _ in scalars("eager")} >= {"loss", "peak", "activations/mean"}
    alarms = [[text for text in seen.messages if "NaN" in text] for seen in (eager, compiled)]
    assert alarms == [["batch 5 holds a NaN"]] * 2


TWO_RANKS = """
    import lightning, torch, torch.distributed as dist, torchmetrics, compile_safe_log

    class Net(lightning.LightningModule):
        def __init__(self, reduces_later, is_compiled):
            super().__init__()
            self.layer, self.reduces_later, self.seen = torch.nn.Linear(3, 1), reduces_later, []
            self.accuracy = torch.nn.ModuleList(torchmetrics.Accuracy("binary") for _ in range(2))
            self.step = torch.compile(self.loss, backend="aot_eager") if is_compiled else self.loss

        def loss(self, batch):
            loss = self.layer(batch).square().mean()
            total = batch.sum()
            dist.all_reduce(total)
            self.log("loss", loss, sync_dist=True, on_epoch=True)
            if self.reduces_later:
                dist.all_reduce(total)
            self.log_dict({"peak": batch.max()}, sync_dist=True, reduce_fx="max")
            accuracy = self.accuracy[self.training]
            accuracy(self.layer(batch)[:, 0].sigmoid(), batch[:, 0] > 0)
            self.log("train" if self.training else "validation", accuracy, on_epoch=True)
            return loss * total.cos()

        def training_step(self, batch):
            return self.step(batch)

        validation_step = training_step

        def on_train_batch_end(self, *_):
            self.seen.append({k: v.item() for k, v in self.trainer.callback_metrics.items()})

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(*options):
        torch.manual_seed(0)
        net = Net(*options)
        trainer = lightning.Trainer(
            max_epochs=1, accelerator="cpu", devices=2, strategy="ddp", logger=False,
            enable_checkpointing=False, enable_progress_bar=False,
        )
        with compile_safe_log.count_graph_breaks() as counted:
            data = torch.utils.data.DataLoader(torch.randn(24, 3), batch_size=4)
            trainer.fit(net, data, data)
        final = ("loss_epoch", "train_epoch", "validation")
        metrics = [*net.seen, *(trainer.callback_metrics[name].item() for name in final)]
        return metrics, [item.why for item in counted.breaks], len(counted.deferred)

    runs = [fit(collective, compiled) for collective in (0, 1) for compiled in (0, 1)]
    torch.save(runs, f"rank{dist.get_rank()}.pt")
"""


@pytest.mark.skipif(not torch.distributed.is_available(), reason="torch has no distributed support")
@pytest.mark.slow
def test_two_ranks_that_sync_get_eagers_metrics(tmp_path):
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d")
    launcher += ("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    interface = "lo" if sys.platform == "linux" else "lo0"
    python(tmp_path, TWO_RANKS, launcher=launcher, GLOO_SOCKET_IFNAME=interface)
    ranks = [torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)]
    assert ranks[0][0][0][-3:] == ranks[1][0][0][-3:], "the ranks did not sync"
    for eager, compiled, eager_with_collective, with_collective in ranks:
        torch.testing.assert_close(compiled[0], eager[0])
        assert compiled[1:] == ([], 4)
        torch.testing.assert_close(with_collective[0], eager_with_collective[0])
        assert any("place among collectives" in why for why in with_collective[1])
