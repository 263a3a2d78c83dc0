"""The reference names all that a user can type."""

import inspect
import re
from pathlib import Path
from typing import get_args

import pytest

import compile_safe_log
from compile_safe_log import handlers
from compile_safe_log._cli.logging_flags import _FLAGS
from compile_safe_log._policy import modes
from compile_safe_log._settings import mode_rules, ranks

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/reference.md").read_text("utf-8")
SOURCE = "".join(path.read_text("utf-8") for path in ROOT.glob("src/**/*.py"))
# CACHE_KEY is the package's entry in vLLM's table of variables, and nobody sets it.
VARIABLES = set(re.findall(r"\bCOMPILE_SAFE_LOG_[A-Z_]+", SOURCE)) - {"COMPILE_SAFE_LOG_CACHE_KEY"}
# RankFormatter has the arguments of logging.Formatter.
CLASSES = [getattr(handlers, name) for name in handlers.__all__ if name != "RankFormatter"]
CONFIGURED = [compile_safe_log.install, *CLASSES]
NAMES = {
    "public names": [*compile_safe_log.__all__, *handlers.__all__],
    "arguments": [name for each in CONFIGURED for name in inspect.signature(each).parameters],
    "commands": [path.stem for path in ROOT.glob("src/*/_cli/commands/[a-z]*.py")],
    "variables": [*VARIABLES, modes.DISABLE, modes.EXCLUDE],
    "modes": get_args(modes.Mode),
    "rules": mode_rules._KNOWN_NAMES,
}


@pytest.mark.parametrize("kind", NAMES)
def test_each_name_is_listed(kind):
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", PAGE))))
    listed |= {f"COMPILE_SAFE_LOG_{name}" for name in re.findall(r"\| `(\w+)` \| `--", PAGE)}
    assert NAMES[kind]
    assert set(NAMES[kind]) - listed == set()


def test_each_logging_setting_has_its_variable_and_flag():
    rows = re.findall(r"^\| `(\w+)` \| `(\w+)` \| `(--[\w-]+)` \|", PAGE, re.MULTILINE)
    assert {name: (f"COMPILE_SAFE_LOG_{short}", flag) for name, short, flag in rows} == {
        name: (ranks.OPTIONS[name].variable, _FLAGS[name][0])
        for name in inspect.signature(compile_safe_log.setup_logging).parameters
    }
