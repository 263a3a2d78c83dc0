"""The mode settings, typed as people type them."""

import logging
import warnings

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import compile_safe_log
from compile_safe_log._policy.families import LOGGING
from compile_safe_log._policy.modes import choose
from compile_safe_log._settings.mode_rules import (
    DISABLE,
    EXCLUDE,
    MODE,
    Rules,
    current_rules,
    describe,
)

SETTINGS = settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
)

modes = st.sampled_from(["defer", "drop", "native"])
methods = st.sampled_from(["debug", "info", "warning", "error", "isenabledfor", "print"])
loggers = st.sampled_from(["app", "app.model", "app.model.layer", "application", "other"])
rules = st.builds(
    Rules,
    default=st.none() | modes,
    by_name=st.dictionaries(methods, modes),
    by_logger=st.dictionaries(loggers, modes),
    disable_logs=st.booleans(),
    excluded=st.frozensets(methods),
)
spaces = st.sampled_from(["", " ", "  ", "\t"])


@st.composite
def typed(draw, items):
    """A list of items in any case, with any separator, spaces and quotes."""
    case = draw(st.sampled_from([str, str.upper, str.title]))
    quote, item_quote = (draw(st.sampled_from(["", '"', "'"])) for _ in range(2))
    separator = draw(st.sampled_from([",", ";", ", ", " ; ", "\n"]))
    equals = f"{draw(spaces)}={draw(spaces)}"
    words = [item_quote + case(item).replace("=", equals) + item_quote for item in items]
    text = separator.join(draw(st.permutations(words))) + draw(st.sampled_from(["", ",", ";"]))
    return draw(spaces) + quote + text + quote + draw(spaces) + draw(st.sampled_from(["", "\r"]))


def rules_from(**variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        return current_rules()


@SETTINGS
@given(rules, st.data())
def test_any_spelling_gives_the_same_rules(meant, data):
    items = [meant.default] if meant.default else []
    items += [f"{name}={mode}" for name, mode in meant.by_name.items()]
    items += [f"logger:{name}={mode}" for name, mode in meant.by_logger.items()]
    words = ["1", "true", "yes", "on"] if meant.disable_logs else ["0", "false", "no", "off", ""]
    variables = {
        MODE: data.draw(typed(items)),
        DISABLE: data.draw(typed([data.draw(st.sampled_from(words))])),
        EXCLUDE: data.draw(typed(sorted(meant.excluded))),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert rules_from(**variables) == meant


@SETTINGS
@given(st.sampled_from([MODE, DISABLE, EXCLUDE]), st.text("dropefinatvw=:,; \"'[]().1\n\\"))
@pytest.mark.filterwarnings("ignore:.*not a known method")
def test_any_text_is_understood_or_refused_by_name(variable, text):
    try:
        assert isinstance(rules_from(**{variable: text}), Rules)
    except ValueError as error:
        assert f"{variable}={text!r}" in str(error)


@SETTINGS
@given(rules, methods.filter(lambda name: name != "print"), loggers)
def test_the_most_specific_rule_wins(rules, method, logger):
    lineage = [logger.rsplit(".", cut)[0] for cut in range(logger.count(".") + 1)]
    ruled = [rules.by_logger[name] for name in lineage if name in rules.by_logger]
    ruled += [rules.by_name[method]] if method in rules.by_name else []
    general = rules.default or ("drop" if rules.disable_logs else "defer")
    if general == "drop" and method in rules.excluded:
        general = "native"
    assert choose(rules, LOGGING, (method, "logging"), logger).mode == [*ruled, general][0]


@pytest.mark.parametrize("value", ["dropp", "warning=keep", "drop,logger:app=off", "info="])
def test_an_unknown_mode_names_the_variable_the_value_and_the_choices(value):
    with pytest.raises(ValueError, match=f"{MODE}='{value}'.*defer, late, drop and native"):
        rules_from(**{MODE: value})


@pytest.mark.parametrize(
    ("variable", "value", "advice"),
    [
        (MODE, "warnign=defer", "Did you mean 'warning'"),
        (EXCLUDE, "info, isEnabledfro", "Did you mean 'isEnabledFor'"),
        (MODE, "my.package=drop", "written logger:my.package=MODE"),
    ],
)
def test_a_likely_typo_gets_a_warning(variable, value, advice):
    with pytest.warns(UserWarning, match=advice):
        rules_from(**{variable: value})


def test_arguments_take_the_place_of_variables(monkeypatch):
    monkeypatch.setenv(MODE, "native")
    monkeypatch.setenv(DISABLE, "1")
    compile_safe_log.install({"error": "defer"}, exclude_methods=[logging.Logger.info, "debug"])
    assert current_rules() == Rules(None, {"error": "defer"}, {}, True, {"info", "debug"})
    assert [setting.source for setting in describe()[:3]] == [
        "install()",
        "environment",
        "install()",
    ]


@pytest.mark.parametrize("wrong", [{"mode": "fast"}, {"mode": 1}, {"disable_logs": "maybe"}])
def test_a_refused_argument_changes_nothing(wrong):
    compile_safe_log.install("drop")
    with pytest.raises(ValueError, match=f"{next(iter(wrong))}="):
        compile_safe_log.install(**wrong)
    assert current_rules().default == "drop"
