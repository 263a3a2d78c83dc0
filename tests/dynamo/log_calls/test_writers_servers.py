"""The metrics of a server: prometheus_client and OpenTelemetry."""

import prometheus_client as prometheus
import torch
from compile_support import assert_deferred, log, run
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

import compile_safe_log


def requests():
    return [(torch.tensor([1.0, n]), f"user {n % 3}") for n in range(10)]


class Prometheus:
    def __init__(self):
        registry = self.registry = prometheus.CollectorRegistry()
        self.calls = prometheus.Counter("calls", "", ["user"], registry=registry)
        self.peak = prometheus.Gauge("peak", "", registry=registry)
        self.sizes = prometheus.Histogram("sizes", "", ["layer"], registry=registry)
        self.sums = prometheus.Summary("sums", "", registry=registry)

    def step(self, x, user):
        log.info("step")
        self.calls.labels("nobody")
        self.calls.labels(user=user).inc()
        for layer in range(2):
            x = x * 2
            self.sizes.labels(layer=str(layer)).observe(x.max().item())
        if x.sum() > 20:
            self.peak.set(x.max())
            self.peak.dec(0.5)
        self.sums.observe(float(x.sum()))
        return x

    def samples(self, _):
        found = (sample for family in self.registry.collect() for sample in family.samples)
        return [str(sample[:3]) for sample in found if not sample.name.endswith("_created")]


def test_prometheus():
    server = Prometheus()
    assert_deferred(server.step, requests, reset=server.__init__, after=server.samples)
    assert any("nobody" in sample for sample in server.samples(None))


def test_a_rule_drops_them():
    server = Prometheus()
    compile_safe_log.install("prometheus=drop")
    got = run(server.step, requests, backend="eager", fullgraph=True, after=server.samples)
    assert got.results[-1] == Prometheus().samples(None)


class Telemetry:
    def __init__(self):
        self.reader = InMemoryMetricReader()
        meter = MeterProvider([self.reader], shutdown_on_exit=False).get_meter("server")
        self.calls, self.peaks = meter.create_counter("calls"), meter.create_histogram("peaks")
        self.last = meter.create_gauge("last")

    def step(self, x, user):
        log.info("step")
        self.calls.add(1, {"user": user})
        self.peaks.record((x * 2).max().item())
        self.last.set(x.sum().item())
        if x.sum() > 5:
            trace.get_current_span().add_event("large", {"sum": x.sum().item(), "user": user})
        return x * 2

    def requests(self):
        tracer = TracerProvider(shutdown_on_exit=False).get_tracer("server")
        for arguments in requests():
            with tracer.start_as_current_span("request"):
                yield arguments

    def seen(self, _):
        metrics = self.reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        points = (point for metric in metrics for point in metric.data.data_points)
        events = [(event.name, dict(event.attributes)) for event in trace.get_current_span().events]
        return str([(p.attributes, getattr(p, "value", 0) or p.sum) for p in points]), str(events)


def test_opentelemetry():
    server = Telemetry()
    got = assert_deferred(server.step, server.requests, reset=server.__init__, after=server.seen)
    assert "'large', {'sum': 10.0" in got.results[-1][1]
