"""The results as Markdown."""

import statistics

from compiled import targets
from compiled.worker import CHECKED_STEPS

_KEY = f"""\
A ratio is the median over rounds in which the contenders took turns, with its quartiles.
Records are those of the first {CHECKED_STEPS} steps that match eager's, out of eager's. Cold
compile is those steps with empty caches, less their running time, in a process that has compiled
before. Peak is the most that a step's own tensors hold at once; on CUDA, all memory reserved."""

_COLUMNS = ["contender", "graphs", "breaks", "recompiles", "records", "cold compile (s)"]
_COLUMNS += ["step (ms)", "step / deleted", "peak (KiB)", "notes"]


def render(results: dict) -> str:
    machine = ", ".join(f"{name} {value}" for name, value in results["machine"].items())
    blocks = ["# Compiled logging", f"`{results['command']}`", machine, _KEY]
    for name, workload in results["workloads"].items():
        entries = workload["contenders"]
        rows = [[contender, *_cells(entries, contender)] for contender in entries]
        blocks += [f"## {name}", workload["description"], table(_COLUMNS, rows)]
    for name, why in results["skipped"].items():
        blocks += [f"## {name}", f"Not run: {why}"]
    rows = [
        [t["target"], t["on"], f"{t['limit']:.2f}", _ratio(t), "met" if t["met"] else "MISSED"]
        for t in sorted(results["targets"], key=lambda t: t["target"])
    ]
    if rows:
        blocks += ["## Targets", table(["ratio", "on", "at most", "measured", ""], rows)]
    return "\n\n".join(blocks) + "\n"


def _cells(entries: dict, contender: str) -> list[str]:
    entry = entries[contender]
    if "error" in entry:
        return [*["-"] * (len(_COLUMNS) - 2), f"FAILED: {entry['error'][:100]}"]
    notes = {
        "LOSES RECORDS": entry["records_delivered"] < entry["records_expected"],
        f"{entry['records_unexpected']} WRONG RECORDS": entry["records_unexpected"],
        "WRONG RESULTS": not entry["results_match"],
        "partly eager": entry["fallbacks"],
    }
    cold = entry["cold_compile_seconds"]
    return [
        *(str(entry[count]) for count in ("graphs", "breaks", "recompiles")),
        f"{entry['records_delivered']}/{entry['records_expected']}",
        f"{statistics.median(cold):.1f}" if cold else "-",
        f"{1000 * statistics.median(entry['step_seconds']):.3f}",
        _ratio(targets.between(entries, contender, "deleted")),
        f"{entry['peak_bytes'] / 1024:.0f}",
        ", ".join(note for note, applies in notes.items() if applies),
    ]


def _ratio(found: dict | None) -> str:
    if found is None:
        return "-"
    spread = f"{found['low']:.2f}-{found['high']:.2f}" if found["samples"] > 1 else "one sample"
    return f"{found['median']:.2f} ({spread})"


def table(header: list[str], rows: list[list[str]]) -> str:
    cells = [[cell.replace("|", "\\|") for cell in row] for row in [header, *rows]]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
