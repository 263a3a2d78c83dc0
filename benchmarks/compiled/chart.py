"""Step time against the `deleted` limit, one panel for each workload."""

import math
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from compiled import targets

_OURS, _LIMIT, _OTHER = "#1f6fb5", "#8fbf8f", "#b8b8b8"
_COLOURS = {"drop": _OURS, "defer": _OURS, "no-lines": _OURS, "deleted": _LIMIT, "by-hand": _LIMIT}


def draw(results: dict, path: Path) -> None:
    workloads = results["workloads"]
    columns = min(4, len(workloads))
    rows = math.ceil(len(workloads) / columns)
    figure = Figure(figsize=(max(8, 3.4 * columns), 2.3 * rows + 0.9), layout="constrained")
    for number, (name, workload) in enumerate(workloads.items(), start=1):
        _panel(figure.add_subplot(rows, columns, number), name, workload["contenders"])
    machine = results["machine"]
    figure.suptitle(
        "Step time / the same model with its log lines deleted (median and quartiles)\n"
        f"torch {machine['torch']}, {machine['backend']}, {machine['processor']}",
        fontsize=10,
    )
    key = [
        Patch(color=_OURS, label="compile_safe_log"),
        Patch(color=_LIMIT, label="limits"),
        Patch(color=_OTHER, label="alternatives"),
        Patch(facecolor="white", edgecolor="black", hatch="///", label="not eager's records"),
    ]
    figure.legend(handles=key, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def _panel(axes, title: str, entries: dict) -> None:
    for row, (contender, entry) in enumerate(entries.items()):
        found = targets.between(entries, contender, "deleted")
        label, end = "failed", 0
        if found is not None:
            median, end = found["median"], found["high"]
            axes.barh(
                row,
                median,
                xerr=[[max(0, median - found["low"])], [max(0, end - median)]],
                color=_COLOURS.get(contender, _OTHER),
                hatch=None if targets.is_faithful(entry) else "///",
                error_kw={"linewidth": 0.8},
            )
            label = f"{median:.2f}"
        axes.text(end, row, f" {label}", va="center", fontsize=8)
    axes.set_yticks(range(len(entries)), list(entries))
    axes.set_ylim(len(entries) - 0.4, -0.6)
    axes.set_title(title, fontsize=9)
    axes.tick_params(labelsize=8)
    axes.margins(x=0.18)
    axes.spines[["top", "right"]].set_visible(False)
