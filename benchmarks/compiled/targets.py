"""Ratios between contenders, and the project's targets for them."""

import itertools
import statistics
from collections.abc import Iterator

# Noise alone moves a ratio by a few percent, so "unchanged" and "linear" need a margin.
_UNCHANGED, _LINEAR = 1.05, 1.5


def ratio(samples: list[float], baseline: list[float]) -> dict | None:
    """The median and quartiles of the ratios within each round."""
    ratios = [a / b for a, b in zip(samples, baseline, strict=False)]
    if not ratios:
        return None
    low, median, high = ratios * 3 if len(ratios) == 1 else _quartiles(ratios)
    return {"median": median, "low": low, "high": high, "samples": len(ratios)}


def _quartiles(values: list[float]) -> list[float]:
    return statistics.quantiles(values, n=4, method="inclusive")


def between(entries: dict, contender: str, baseline: str, measure="step_seconds") -> dict | None:
    return ratio(*(entries.get(name, {}).get(measure, []) for name in (contender, baseline)))


def is_faithful(entry: dict) -> bool:
    delivered_all = entry["records_delivered"] == entry["records_expected"]
    return delivered_all and not entry["records_unexpected"]


def evaluate(results: dict) -> list[dict]:
    return [
        {"target": target, "on": on, "limit": limit, **found, "met": found["median"] <= limit}
        for target, on, limit, found in _comparisons(results)
        if found is not None
    ]


def _comparisons(results: dict) -> Iterator[tuple]:
    for name, workload in results["workloads"].items():
        entries = workload["contenders"]
        for contender, baseline, most in (
            ("drop", "deleted", 1.02),
            ("defer", "by-hand", 1.03) if workload["is_enabled"] else ("defer", "deleted", 1.02),
            ("defer", "plain", 1.0),
            ("drop", "plain", 1.0),
        ):
            found = between(entries, contender, baseline)
            yield f"step: {contender} / {baseline}", name, most, found
        # Unlike `deleted`, `by-hand` also compiles the kernels that compute the logged values.
        for contender, baseline, most in (
            ("drop", "deleted", 1.10),
            ("defer", "by-hand", 1.10),
            ("no-lines", "deleted", 1.03),
        ):
            found = between(entries, contender, baseline, "cold_compile_seconds")
            yield f"cold compile: {contender} / {baseline}", name, most, found
        peaks = (entries.get(contender, {}).get("peak_bytes") for contender in ("defer", "by-hand"))
        yield "peak memory: defer / by-hand", name, 1.0, ratio(*([n] * bool(n) for n in peaks))
    yield from _growth(results["workloads"])
    if overheads := results["overheads"]:
        found = {name: ratio(*sides.values()) for name, sides in overheads.items()}
        yield "import / import logging, wrapt", "", 2.0, found["import"]
        yield "eager logging: installed / not", "", _UNCHANGED, found["eager_logging"]


def _growth(workloads: dict) -> Iterator[tuple]:
    """Growth is linear if what each call adds to `deleted` does not rise with their number."""
    # What a single call adds is lost in the noise.
    series = [(name, w) for name, w in workloads.items() if (w["calls"] or 0) > 1]
    for (small_name, small), (large_name, large) in itertools.pairwise(series):
        if small["compile_mode"] != large["compile_mode"]:
            continue
        for label, measure in (("step", "step_seconds"), ("cold compile", "cold_compile_seconds")):
            found = ratio(_added_per_call(large, measure), _added_per_call(small, measure))
            target = f"{label}: what a deferred call adds, as calls grow"
            yield target, f"{large_name} / {small_name}", _LINEAR, found


def _added_per_call(workload: dict, measure: str) -> list[float]:
    entries = workload["contenders"]
    samples = (entries.get(name, {}).get(measure, []) for name in ("defer", "deleted"))
    return [(a - b) / workload["calls"] for a, b in zip(*samples, strict=False) if a > b]
