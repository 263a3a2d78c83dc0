"""Switch the package on and off. Dynamo is patched once it is imported, never imported for it."""

from __future__ import annotations

import importlib
import os
import sys
import threading
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import wrapt

from compile_safe_log import _state

_lock = threading.RLock()
_is_wanted = False


def install(
    mode: str | Mapping[str, str] | None = None,
    *,
    disable_logs: bool | str | None = None,
    exclude_methods: str | Iterable[str] | None = None,
) -> None:
    """Activate the package, as importing it does, and choose its settings.

    Each argument takes the place of a variable, which applies where the argument is None:
    `mode` of COMPILE_SAFE_LOG_MODE, `disable_logs` of DISABLE_LOGS_WHILE_COMPILING, and
    `exclude_methods` of LOGGER_METHODS_TO_EXCLUDE_FROM_DISABLE. If the behaviour changes, code
    that is already compiled is compiled again at its next call.
    """
    from compile_safe_log._settings.mode_rules import set_arguments

    if (late := sys.modules.get("compile_safe_log._late")) is not None:
        late.flush_briefly()
    with _lock:
        set_arguments(mode, disable_logs, exclude_methods)
        _set_wanted(True)


def uninstall() -> None:
    """Remove every patch, discard the code that was compiled with them, and forget the settings."""
    if (late := sys.modules.get("compile_safe_log._late")) is not None:
        late.stop()
    with _lock:
        _set_wanted(False)
        _state.clear()


def is_installed() -> bool:
    """Whether the package is active, or will be as soon as PyTorch's compiler is imported."""
    return _is_wanted


def activate_on_import() -> None:
    global _is_wanted
    _is_wanted = True
    wrapt.register_post_import_hook(lambda _: _update_patches(), "torch._dynamo")
    wrapt.register_post_import_hook(_join_vllms_keys, "vllm.envs")
    if os.environ.get("COMPILE_SAFE_LOG_LAYERS"):
        log_layers_when_compiled()


def log_layers_when_compiled() -> None:
    """Have `log_layers` applied to the modules that are compiled, once torch is imported."""

    def begin(_: ModuleType) -> None:
        wrapt.wrap_function_wrapper("torch", "compile", compile_watched)

    def compile_watched(original: Any, _: object, args: Any, kwargs: Any) -> Any:
        # Imported only now, because it loads the compiler.
        importlib.import_module("compile_safe_log._layers.automatic").watch(*args, **kwargs)
        return original(*args, **kwargs)

    wrapt.register_post_import_hook(begin, "torch")


def _join_vllms_keys(envs: ModuleType) -> None:
    """Add an entry to vLLM's table of variables, all of which go into its compile caches' keys."""
    from compile_safe_log._cache_key import cache_key

    getattr(envs, "environment_variables", {})["COMPILE_SAFE_LOG_CACHE_KEY"] = cache_key


def _set_wanted(is_wanted: bool) -> None:
    global _is_wanted
    _is_wanted = is_wanted
    if "torch._dynamo" in sys.modules:
        _update_patches()


def _update_patches() -> None:
    from compile_safe_log._dynamo.seams import activation

    with _lock:
        if _is_wanted:
            activation.activate()
        else:
            activation.deactivate()
