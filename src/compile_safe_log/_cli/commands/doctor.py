"""`compile-safe-log doctor`: what to paste into a bug report."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import compile_safe_log
from compile_safe_log._breaks import count_graph_breaks, text
from compile_safe_log._cli import folder_test
from compile_safe_log._settings import ranks
from compile_safe_log._terminal import print_lines

_OTHER_PACKAGES = ("transformers", "diffusers", "accelerate", "deepspeed", "loguru", "structlog")
_TORCH_VARIABLES = ("TORCHDYNAMO_", "TORCH_COMPILE_", "TORCH_LOGS")
_FAILED, _INACTIVE = "FAILED", "inactive"

_Rows = Iterator[tuple[str, str, str]]


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="show versions, patches and settings, and run a self-test",
        description="Show versions, the state of each patch and the settings in force, try the log "
        "folder, and compile a function that logs. Exits with status 1 if anything fails.",
    )
    parser.add_argument(
        "--log-dir", metavar="DIR", help="the log folder to try (default: COMPILE_SAFE_LOG_DIR)"
    )
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        type=str.lower,
        help="also check transfers, streams and CUDA graphs; with cpu, the CPU stands in for a GPU",
    )
    parser.set_defaults(handler=_doctor)


def _doctor(args: argparse.Namespace) -> int:
    sections: dict[str, list[Callable[[], _Rows]]] = {
        "Versions": [_versions],
        "Settings": [_mode_settings, lambda: iter(ranks.describe()), _torch_settings],
        "Log folder": [lambda: _log_folder(args.log_dir)],
        "Seams": [_seams],
        "Self-test": [_self_test],
    }
    if args.device:
        title = "On the GPU" if args.device == "cuda" else "With the CPU standing in for a GPU"
        sections[title] = [lambda: _device_test(args.device)]
    states: set[str] = set()
    for title, sources in sections.items():
        rows = [row for source in sources for row in _survive(source)]
        states.update(state for _, state, _ in rows)
        # Section by section, so that a crash or a hang further on leaves something to paste.
        print_lines([*text.titled({title: text.table(rows)}, text.wants_colour(sys.stdout)), ""])
    if _FAILED in states:
        print_lines(["Something failed: see above."])
        return 1
    inactive = (
        "The self-test passed. What an inactive seam covers is left to PyTorch. "
        "docs/versions.md lists all that older releases cannot do."
    )
    print_lines([inactive if _INACTIVE in states else "All is well."])
    return 0


def _survive(source: Callable[[], _Rows]) -> _Rows:
    try:
        yield from source()
    except Exception as error:
        yield type(error).__name__, _FAILED, _first_line(error)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _versions() -> _Rows:
    package = os.path.dirname(compile_safe_log.__file__)
    yield "compile-safe-log", _version("compile-safe-log") or "not installed", package
    yield "python", platform.python_version(), platform.platform()
    for name in ("wrapt", *_OTHER_PACKAGES):
        if version := _version(name):
            yield name, version, ""
    import torch

    has_gpu = torch.cuda.is_available()
    yield "torch", torch.__version__, torch.cuda.get_device_name() if has_gpu else "no GPU"


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _mode_settings() -> _Rows:
    from compile_safe_log._settings import mode_rules

    yield from mode_rules.describe()


def _torch_settings() -> _Rows:
    for name, value in sorted(os.environ.items()):
        if name.startswith(_TORCH_VARIABLES):
            yield name, value, "environment, read by PyTorch"


def _log_folder(given: str | None) -> _Rows:
    directory = ranks.resolve_one("log_dir", given)
    if directory is None:
        yield "folder", "not run", "needs --log-dir or COMPILE_SAFE_LOG_DIR"
        return
    for name, is_ok, detail in folder_test.try_folder(directory):
        yield name, "ok" if is_ok else _FAILED, detail


def _seams() -> _Rows:
    importlib.import_module("torch._dynamo")  # the patches wait for this import
    from compile_safe_log._dynamo.seams.activation import seam_states

    for name, is_active, detail in seam_states():
        yield name, "active" if is_active else _INACTIVE, detail
    with count_graph_breaks():  # raises if Dynamo cannot be watched
        pass
    yield "counter", "active", "counting graph breaks, only while asked to"


def _self_test() -> _Rows:
    from compile_safe_log._cli.self_test import CHECKS

    return _run_checks(CHECKS)


def _device_test(device: str) -> _Rows:
    import torch

    from compile_safe_log._cli.device_test import CHECKS

    if device == "cuda" and not torch.cuda.is_available():
        return iter([("cuda", _FAILED, "PyTorch sees no GPU. Use --device cpu.")])
    return _run_checks(CHECKS, device)


def _run_checks(checks: Mapping[str, Callable[..., str | None]], *arguments: str) -> _Rows:
    for name, check in checks.items():
        try:
            seen = check(*arguments)
            yield (name, "ok", seen) if seen else (name, "not run", "needs --device cuda")
        except Exception as error:
            yield name, _FAILED, f"{type(error).__name__}: {_first_line(error)}"
