"""Run the user's program in this process, as `python SCRIPT` or `python -m MODULE` would."""

from __future__ import annotations

import argparse
import atexit
import builtins
import dataclasses
import importlib.machinery
import importlib.util
import marshal
import os
import pkgutil
import sys
import threading
import types
from typing import Any

from compile_safe_log._cli.errors import CommandError
from compile_safe_log._ranks.identity import failures, lifetime


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m",
        dest="module",
        nargs=argparse.REMAINDER,
        help="MODULE [ARGS]: run a module, as `python -m` does",
    )
    parser.add_argument(
        "script",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARGS]",
        help="the program; all that follows it is the program's own",
    )


@dataclasses.dataclass(frozen=True)
class Program:
    target: str
    arguments: list[str]
    is_module: bool

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> Program:
        is_module = args.module is not None
        words = [*(args.module or ()), *args.script]  # argparse cuts -m's words at a `--`
        target, *arguments = (words[1:] if words[:1] == ["--"] else words) or [""]
        if not target:
            raise CommandError("there is no program to run. Give a SCRIPT, or -m MODULE.")
        if not is_module and not os.path.exists(target):
            hint = "Check the path, or use -m for a module."
            if target.startswith("python"):
                hint = "Leave out the interpreter, and start with the script."
            raise CommandError(f"cannot run {target!r}: there is no such file. {hint}")
        return cls(target, arguments, is_module)

    @property
    def words(self) -> list[str]:
        """The command-line words that give this program again."""
        return ["-m" if self.is_module else "--", self.target, *self.arguments]

    def run(self) -> int | KeyboardInterrupt:
        """Run to the very end, with threads and exit handlers. Returns the exit status."""
        ending: int | KeyboardInterrupt = 0
        # The module that holds `python -m compile_safe_log` is still running: keep it alive.
        launcher = sys.modules["__main__"]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(main).update(__builtins__=builtins)
        if sys.version_info < (3, 14):
            vars(main).update(__annotations__={})
        try:
            code = self._load_module(main) if self.is_module else self._load_script(main)
            exec(code, vars(main))
        except _CannotStart as error:
            sys.modules["__main__"] = launcher
            raise CommandError(f"cannot run {self.target!r}: {error}") from None
        except SystemExit as request:
            lifetime.report_exit(request.with_traceback(_programs_frames(request)))
            ending = failures.exit_status(request)
            if not isinstance(request.code, int | None):
                print(request.code, file=sys.stderr)
        except BaseException as error:
            trace = _programs_frames(error)
            sys.excepthook(type(error), error.with_traceback(trace), trace)
            ending = error if isinstance(error, KeyboardInterrupt) else 1
        # Python would do these two after we return, too late to count them or set the status.
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        return ending

    def _load_module(self, main: types.ModuleType) -> types.CodeType:
        _set_first_path(os.getcwd())
        sys.argv[:] = ["-m", *self.arguments]
        spec = _find_module(self.target)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = _find_module(f"{self.target}.__main__")
        if spec is None:
            raise _CannotStart(
                "there is no such module, or package with a __main__.py. "
                "Check the name, or leave out -m for a script."
            )
        sys.argv[0] = spec.origin or self.target
        return _adopt(main, spec)

    def _load_script(self, main: types.ModuleType) -> types.CodeType:
        path = os.path.abspath(self.target)
        sys.argv[:] = [self.target, *self.arguments]
        if importer := pkgutil.get_importer(path):  # a directory or a zip file
            _set_first_path(path, always=True)
            if spec := importer.find_spec("__main__"):
                return _adopt(main, spec)
            raise _CannotStart("it holds no __main__.py. Name a script in it.")
        try:
            with open(path, "rb") as file:
                source = file.read()
        except OSError as error:
            raise _CannotStart(f"{error.strerror}. Check the file.") from None
        _set_first_path(os.path.dirname(os.path.realpath(path)))
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        if source.startswith(importlib.util.MAGIC_NUMBER):
            code: types.CodeType = marshal.loads(source[16:])  # past a .pyc file's header
            return code
        return compile(source, path, "exec", dont_inherit=True)


class _CannotStart(Exception):
    pass


def _find_module(name: str) -> importlib.machinery.ModuleSpec | None:
    if not name or name.startswith("."):
        return None
    try:
        return importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # a parent package exists, and fails on an import of its own
        return None


def _adopt(main: types.ModuleType, spec: importlib.machinery.ModuleSpec) -> types.CodeType:
    loader: Any = spec.loader
    code: types.CodeType | None = loader.get_code(spec.name)
    if code is None:
        raise _CannotStart("it holds no Python code. Name a module written in Python.")
    vars(main).update(
        __file__=spec.origin,
        __cached__=spec.cached,
        __loader__=loader,
        __package__=spec.parent,
        __spec__=spec,
    )
    return code


def _set_first_path(path: str, *, always: bool = False) -> None:
    """Python made room at the front for the launcher's folder, unless -P or -I forbade it."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = path
    elif always:
        sys.path.insert(0, path)


def _programs_frames(error: BaseException) -> types.TracebackType | None:
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    return trace
