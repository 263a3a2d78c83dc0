"""Find the mode rules that name nothing known, and that no call has matched: likely typos."""

from __future__ import annotations

import logging

from compile_safe_log._decisions import Decision
from compile_safe_log._settings.mode_rules import current_rules, known_names
from compile_safe_log._settings.values import SettingError


class RuleUse:
    def __init__(self) -> None:
        self._matched: set[str] = set()

    def note(self, decision: Decision) -> None:
        # A rule that names the callee is no typo, even where another rule came first.
        self._matched |= {decision.rule, decision.callee.rpartition(".")[2].lower()}

    def unmatched(self) -> list[str]:
        try:
            rules = current_rules()
        except SettingError:  # the compilation reports it
            return []
        unknown = {name: mode for name, mode in rules.by_name.items() if name not in known_names()}
        if rules.by_logger:
            loggers = {"root", *map(str.lower, list(logging.root.manager.loggerDict))}
            unknown |= {
                f"logger:{name}": mode
                for name, mode in rules.by_logger.items()
                if name not in loggers
            }
        return [f"{name}={mode}" for name, mode in unknown.items() if name not in self._matched]
