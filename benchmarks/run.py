"""Benchmark compiled logging against every alternative, and write a table, JSON and a chart.

python benchmarks/run.py            everything
python benchmarks/run.py --quick    the small MLPs, one model and some of the growth series
python benchmarks/run.py --smoke    counts only, for CI; needs no C++ compiler
python benchmarks/run.py --workloads gpt2-small
python benchmarks/run.py --workloads 'mlp-*-small' --contenders defer,by-hand --cold defer
"""

import argparse
import dataclasses
import fnmatch
import importlib.util
import json
import os
import platform
import re
import shlex
import sys
import tempfile
import time
from pathlib import Path

import torch
from compiled import overheads, tables, targets, worker
from compiled.contenders import CONTENDERS
from compiled.race import ContenderFailed, Race
from compiled.worker import positive
from compiled.workloads import WORKLOADS


@dataclasses.dataclass(frozen=True)
class Form:
    workloads: str
    rounds: int
    cold: dict[str, str]
    """For workloads that match a pattern, the contenders whose cold compile is timed."""
    backend: str = "inductor"


# A cold compile costs more than all else together, so each form picks where to pay for one.
FORMS = {
    "full": Form(
        "*",
        21,
        {
            "mlp-tensor-small": "*",
            "mlp-*-small": "deleted,by-hand,drop,defer",
            "*-small": "deleted,defer",
            "growth-*": "deleted,by-hand,defer",
        },
    ),
    "quick": Form(
        "mlp-*-small,bart-small,growth-10,growth-100",
        15,
        {"mlp-item-small": "deleted,plain,drop,defer,no-lines", "growth-*": "deleted,defer"},
    ),
    "smoke": Form("mlp-item-small,bart-small", 2, {"mlp-*": "deleted,defer"}, "aot_eager"),
}


def select(patterns: str, names) -> list[str]:
    """The names that match any of a list of shell patterns, in their table's order."""
    chosen = set()
    for pattern in filter(None, re.split(r"[,\s]+", patterns.lower())):
        matches = fnmatch.filter(names, pattern) or fnmatch.filter(names, f"{pattern}-*")
        if not matches and pattern not in ("all", "none"):
            raise argparse.ArgumentTypeError(f"{pattern!r} matches none of: {', '.join(names)}")
        chosen.update(names if pattern == "all" else matches)
    return [name for name in names if name in chosen]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    form = parser.add_mutually_exclusive_group()
    for name in ("quick", "smoke"):
        form.add_argument(f"--{name}", dest="form", action="store_const", const=name)
    parser.set_defaults(form="full")
    add = parser.add_argument
    add("--list", action="store_true", help="describe the workloads and contenders, and exit")
    for flag, names, description in (
        ("--workloads", WORKLOADS, "names or shell patterns, separated by commas"),
        ("--contenders", CONTENDERS, "likewise; eager and deleted, the references, always run"),
        ("--cold", CONTENDERS, "contenders whose cold compile is timed on every workload"),
    ):
        add(flag, type=lambda text, n=names: select(text, n), metavar="LIST", help=description)
    add("--cold-runs", type=positive, default=1, metavar="N", help="samples of each cold compile")
    add("--rounds", type=positive, metavar="N", help="turns that each contender is timed for")
    add("--no-overheads", action="store_true", help="do not time the import and eager logging")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    add("--backend", help="default: inductor")
    add(
        "--compile-mode",
        action="append",
        choices=["default", "reduce-overhead"],
        help="may be repeated; default: both on CUDA",
    )
    add("--threads", type=positive, default=1, metavar="N", help="CPU threads (default: 1)")
    add("--timeout", type=positive, default=600, metavar="SECONDS", help="for one compilation")
    add("--output", type=Path, default=Path("build/benchmark"), metavar="DIR")
    args = parser.parse_args()

    form = FORMS[args.form]
    has_cuda = torch.cuda.is_available()
    if args.device == "cuda" and not has_cuda:
        parser.error("--device cuda: PyTorch sees no GPU. Use --device cpu.")
    args.device = args.device or ("cuda" if has_cuda else "cpu")
    args.backend = args.backend or form.backend
    args.rounds = args.rounds or form.rounds
    if args.workloads is None:
        args.workloads = select(form.workloads, WORKLOADS)
    wanted = {"eager", "deleted", *(CONTENDERS if args.contenders is None else args.contenders)}
    args.contenders = [name for name in CONTENDERS if name in wanted]
    has_cuda_graphs = args.device == "cuda" and args.backend == "inductor"
    args.compile_mode = args.compile_mode or ["default", "reduce-overhead"][: 1 + has_cuda_graphs]
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output {str(args.output)!r}: {error.strerror}. Name a folder.")
    return args


def cold_contenders(args: argparse.Namespace, workload: str) -> list[str]:
    if args.cold is None:
        rules = FORMS[args.form].cold.items()
        names = next((names for on, names in rules if fnmatch.fnmatch(workload, on)), "")
        chosen = select(names, CONTENDERS)
    else:
        chosen = ["deleted", *args.cold] if args.cold else []
    return [name for name in chosen if CONTENDERS[name].compiles]


def describe_machine(args: argparse.Namespace) -> dict:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    processor = model[1] if model else platform.processor() or platform.machine()
    return {
        "processor": torch.cuda.get_device_name() if args.device == "cuda" else processor,
        "cores": os.cpu_count(),
        "threads": args.threads,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "backend": args.backend,
    }


def save(results: dict, folder: Path) -> None:
    results["targets"] = targets.evaluate(results)
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    (folder / "results.md").write_text(tables.render(results), encoding="utf-8")


def main() -> int:
    args = parse_arguments()
    if args.list:
        for name, item in (*WORKLOADS.items(), *CONTENDERS.items()):
            print(f"{name:20}{item.description}")
        return 0
    started = time.monotonic()

    def say(text: str) -> None:
        print(f"{time.monotonic() - started:5.0f} s  {text}", file=sys.stderr, flush=True)

    results = {
        "format": "compile-safe-log/benchmark",
        "version": 1,
        "command": shlex.join(["python", "benchmarks/run.py", *sys.argv[1:]]),
        "machine": describe_machine(args),
        "workloads": {},
        "skipped": {},
        "overheads": None,
    }
    plan = [(mode, name) for mode in args.compile_mode for name in args.workloads]
    with tempfile.TemporaryDirectory(prefix="benchmark-", ignore_cleanup_errors=True) as scratch:
        for number, (mode, name) in enumerate(plan, start=1):
            label = name if mode == "default" else f"{name} ({mode})"
            say(f"[{number}/{len(plan)}] {label}")
            torch_mode = None if mode == "default" else mode
            setup = worker.Setup(args.device, args.backend, torch_mode, args.threads)
            race = Race(name, setup, args.timeout, Path(scratch), say)
            try:
                cold = cold_contenders(args, name)
                entries = race.run(args.contenders, cold, args.cold_runs, args.rounds)
            except (ImportError, ContenderFailed) as error:
                say(f"  not run: {error}. `pip install '.[benchmark]'` brings the right releases.")
                results["skipped"][label] = str(error)
                continue
            workload = WORKLOADS[name]
            results["workloads"][label] = {
                "description": workload.description,
                "compile_mode": mode,
                "is_enabled": workload.is_enabled,
                "calls": workload.calls,
                "contenders": entries,
            }
            save(results, args.output)  # an interrupted run keeps what it has measured
    if not args.no_overheads:
        say("the import, and eager logging")
        results["overheads"] = overheads.measure(args.rounds)
    save(results, args.output)
    print(tables.render(results))
    (args.output / "chart.png").unlink(missing_ok=True)
    if importlib.util.find_spec("matplotlib") is None:
        say("no chart: matplotlib is not installed")
    elif results["workloads"]:
        importlib.import_module("compiled.chart").draw(results, args.output / "chart.png")
    say(f"results are in {args.output}")
    return 1 if results["skipped"] else 0


if __name__ == "__main__":
    sys.exit(main())
