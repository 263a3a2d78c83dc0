"""Choose the modules to watch, under the names that they have without any wrapper."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable

import torch

from compile_safe_log._settings.values import split_list

# What torch.compile and activation checkpointing put into a module's name.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PARALLEL = torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel
_LISTS = torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential
_NAMES_SHOWN = 12


def choose(
    model: torch.nn.Module, include: str | Iterable[str] | None
) -> dict[str, torch.nn.Module]:
    """Return the modules that match, in the model's order. Each pattern must match one."""
    modules = _named(model)
    if include is None:
        return _repeated_blocks(modules) or {type(model).__name__: model}
    patterns = split_list(include) if isinstance(include, str) else include
    patterns = list(patterns) if isinstance(patterns, Iterable) else [patterns]
    chosen = set[str]()
    for pattern in patterns or [""]:
        if not isinstance(pattern, str):
            raise TypeError(f"include has {pattern!r}, which is no pattern. Use one like '*.mlp'.")
        if not (found := [name for name in modules if fnmatch.fnmatchcase(name, pattern)]):
            kinds = {re.sub(r"\b\d+\b", "*", name): None for name in modules}
            raise ValueError(
                f"include={pattern!r} matches no module of this {type(model).__name__}. Use a "
                f"shell pattern for whole names, such as: {', '.join(list(kinds)[:_NAMES_SHOWN])}."
            )
        chosen.update(found)
    for name in modules:  # a list is never called, so it stands for its items
        if (parent := name.rpartition(".")[0]) in chosen and isinstance(
            modules[parent], _LISTS[:2]
        ):
            chosen.add(name)
    return {n: m for n, m in modules.items() if n in chosen and not isinstance(m, _LISTS[:2])}


def _named(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Return the submodules by name. A wrapped one takes its wrapper's, so its hook is compiled."""
    while hasattr(model, "_orig_mod") or isinstance(model, _PARALLEL):
        model = next(model.children())
    names = (
        (".".join(part for part in name.split(".") if part not in _WRAPPERS), module)
        for name, module in model.named_modules()
    )
    return {name: module for name, module in names if name}


def _repeated_blocks(modules: dict[str, torch.nn.Module]) -> dict[str, torch.nn.Module]:
    """Return the items of the outermost lists that hold just one class, or else the children."""
    children: dict[str, list[str]] = {}
    for name in modules:
        children.setdefault(name.rpartition(".")[0], []).append(name)

    def blocks_in(parent: str) -> list[str]:
        items = children.get(parent, [])
        is_list = isinstance(modules.get(parent), _LISTS) or not parent
        if is_list and items[1:] and len({type(modules[item]) for item in items}) == 1:
            return callable_in(items)
        return [block for item in items for block in blocks_in(item)]

    def callable_in(items: list[str]) -> list[str]:
        """Return the names, with each list that has no forward replaced by what is in it."""
        found = []
        for item in items:
            is_list = isinstance(modules[item], _LISTS[:2])
            found += callable_in(children.get(item, [])) if is_list else [item]
        return found

    return {name: modules[name] for name in blocks_in("") or callable_in(children.get("", []))}
