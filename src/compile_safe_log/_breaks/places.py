"""Name a place in the code so that the name holds in another checkout, and when lines move."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePath

_SITE_PACKAGES = re.compile(r".*[/\\](site|dist)-packages[/\\]")


def project_root() -> str:
    """The top of the git checkout that holds the working directory, or else that directory."""
    try:
        here = Path.cwd()
    except OSError:  # it has been deleted
        return ""
    return str(next((up for up in (here, *here.parents) if os.path.exists(up / ".git")), here))


def without_site_packages(filename: str) -> str:
    return _SITE_PACKAGES.sub("", filename)


def relative_path(filename: str, root: str) -> str:
    """The file's path from site-packages, from `root`, or from the folder it was imported from."""
    path = PurePath(without_site_packages(filename))
    if path.is_absolute():
        searched = (entry for entry in sys.path if isinstance(entry, str))
        for folder in filter(None, (root, *sorted(searched, key=len, reverse=True))):
            for spelling in (path, PurePath(os.path.realpath(path))):
                if spelling.is_relative_to(folder):
                    return spelling.relative_to(folder).as_posix()
    return path.as_posix()


def qualified_name(filename: str, lineno: int, function: str) -> str:
    """`Attention.forward` for `forward`, since a model's file has many of that name.

    It is read from the source: Python 3.10 has no `co_qualname`, nor has a frame that Dynamo made.
    """
    scopes = _scopes("".join(linecache.getlines(filename)))
    around = [name for lines, name in scopes if lineno in lines]
    named = [name for name in around if name.rpartition(".")[2] == function]
    return named[-1] if named else ".".join([*around[-1:], function])


@functools.lru_cache(maxsize=32)
def _scopes(source: str) -> list[tuple[range, str]]:
    try:
        return list(_definitions(ast.parse(source), ""))
    except (SyntaxError, ValueError, RecursionError):  # a notebook's cell, or a file since edited
        return []


def _definitions(node: ast.AST, prefix: str) -> Iterator[tuple[range, str]]:
    """The lines and the name of each class and function, outer ones first."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)):
            first = min([child.lineno, *(decorator.lineno for decorator in child.decorator_list)])
            yield range(first, (child.end_lineno or first) + 1), prefix + child.name
            yield from _definitions(child, f"{prefix}{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from _definitions(child, prefix)
