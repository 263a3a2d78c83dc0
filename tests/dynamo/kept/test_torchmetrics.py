"""torchmetrics is a row of the table, and needs no rule."""

import pytest
import torch
from compile_support import assert_deferred, assert_faithful, log, needs_torch, run

torchmetrics = pytest.importorskip("torchmetrics")
pytestmark = needs_torch("2.9")


class Largest(torchmetrics.Metric):
    def __init__(self, **options):
        super().__init__(**options)
        self.add_state("value", torch.tensor(0.0), "max")

    def update(self, logits, target):
        self.value = max(self.value, logits.max())

    def compute(self):
        return self.value


def batches():
    return [(torch.randn(6, 3), torch.randint(3, (6,))) for _ in range(10)]


def accuracy():
    return torchmetrics.Accuracy("multiclass", num_classes=3)


def collection():
    return torchmetrics.MetricCollection(
        [accuracy(), torchmetrics.AUROC("multiclass", num_classes=3)]
    )


def check(metric, use, assertion=assert_deferred, **options):
    def step(logits, target):
        logits = logits * 2
        use(metric, logits, target)
        return logits.add_(1)

    return assertion(step, batches, reset=metric.reset, after=lambda _: metric.compute(), **options)


@pytest.mark.filterwarnings("ignore:No positive samples")
@pytest.mark.parametrize("make", [accuracy, collection, Largest])
def test_updates_and_calls_whose_value_is_unused_or_logged(make):
    def use(metric, *batch):
        metric.update(*batch)
        metric(*batch)
        log.info(f"batch: {metric(*batch)}")

    check(make(), use)


def test_a_frame_that_never_logs_and_drop_keep_every_number(monkeypatch):
    monkeypatch.setenv("DISABLE_LOGS_WHILE_COMPILING", "1")
    metric = accuracy()
    got, expected = (
        check(metric, lambda m, *batch: m.update(*batch), run, backend=name)
        for name in ("eager", None)
    )
    assert (got.results, len(got.graphs)) == (expected.results, 1)


@pytest.mark.parametrize(
    ("options", "use", "why"),
    [
        ({}, lambda m, x, t: x.mul_(m(x, t)), "uses its result"),
        ({}, lambda m, x, t: [m.update(x, t), x.mul_(m.value)], "goes on to read"),
        ({"dist_sync_on_step": True}, lambda m, x, t: m(x, t), "place among collectives"),
    ],
)
def test_calls_that_stay_native(options, use, why):
    with torch._dynamo.config.patch(recompile_limit=1):
        check(Largest(**options), use, assert_faithful, why=why)


def test_a_metric_that_draws_random_numbers_stays_in_place():
    metric = torchmetrics.BootStrapper(accuracy(), 2)
    with torch._dynamo.config.patch(recompile_limit=1):
        got = check(metric, lambda m, *batch: [m.update(*batch)], run, backend="eager")
    assert any("may draw random numbers" in decision.why for decision in got.decisions)


def test_a_metric_that_reads_a_weight_which_the_step_then_changes():
    weight = torch.ones(())

    class Scaled(Largest):
        def update(self, logits, target):
            self.value = weight.clone()

    def use(metric, *batch):
        metric.update(*batch)
        weight.copy_(batch[0].sum())

    metric = Scaled()
    metric.reset = lambda: weight.fill_(1)
    with torch._dynamo.config.patch(recompile_limit=1):
        check(metric, use, assert_faithful, why="changes later")
