"""Draw the layers' root mean squares, by step."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from compile_safe_log._layers.watch import Row

_MOST_LABELS = 48


def draw(
    layers: Sequence[str], history: Mapping[int, Sequence[Row]], path: str | os.PathLike[str]
) -> None:
    """Save one panel for outputs and one for gradients. A value that is not finite is red."""
    try:
        from matplotlib import colormaps, colors, figure
    except ImportError as error:
        raise ImportError(
            "plot() needs matplotlib. Install it, or this package with its extra `plot`."
        ) from error
    cells = {(row.kind, row.layer, step): row for step, rows in history.items() for row in rows}
    if not (kinds := [k for k in ("output", "gradient") if any(key[0] == k for key in cells)]):
        raise ValueError("There is nothing to plot yet. Call the model first.")
    steps, height = sorted(history), 1.6 + 0.2 * min(len(layers), _MOST_LABELS)
    picture = figure.Figure(figsize=(1.5 + 4.5 * len(kinds), height), layout="constrained")
    panels: Any = picture.subplots(1, len(kinds), sharey=True, squeeze=False)[0]
    for panel, kind in zip(panels, kinds, strict=True):
        grid = [[cells.get((kind, layer, step)) for step in steps] for layer in layers]
        sizes = [[_size(row) for row in line] for line in grid]
        known = [size for line in sizes for size in line if size > 0] or [1.0]
        scale = colors.LogNorm(min(known), max(known) * 1.01)
        image = panel.imshow(sizes, aspect="auto", norm=scale, cmap=colormaps["viridis"])
        bad = [[1 if row and row.nonfinite else math.nan for row in line] for line in grid]
        panel.imshow(bad, aspect="auto", cmap=colors.ListedColormap(["#d62728"]))
        picture.colorbar(image, ax=panel)
        panel.set(title=f"rms of the {kind} (red: not finite)", xlabel="step")
        panel.set_xticks(*_ticks(steps, 8))
    panels[0].set_yticks(*_ticks(layers, _MOST_LABELS), fontsize=8, parse_math=False)
    picture.savefig(os.path.expanduser(path), dpi=110)


def _size(row: Row | None) -> float:
    return row.rms if row is not None and math.isfinite(row.rms) else math.nan


def _ticks(labels: Sequence[object], most: int) -> tuple[list[int], list[str]]:
    """Return evenly spaced places, the last one among them, and their labels."""
    places = sorted(range(len(labels) - 1, -1, -math.ceil(len(labels) / most)))
    return places, [str(labels[place]) for place in places]
