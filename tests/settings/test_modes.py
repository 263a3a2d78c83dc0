"""What each setting does to compiled code."""

import logging
import warnings

import pytest
import torch
from compile_support import assert_faithful, log, run

import compile_safe_log
from compile_safe_log._settings.mode_rules import DISABLE, EXCLUDE, MODE

library = logging.getLogger("library.models")


def step(x):
    y = x + 1
    log.info("info %s", y.shape)
    log.log(logging.WARNING, "warning")
    library.error("library")
    warnings.warn("warned", stacklevel=1)
    return y * 2


@pytest.mark.parametrize(
    ("variables", "kept", "has_breaks"),
    [
        ({}, "info warning library warned", False),
        ({DISABLE: "0", EXCLUDE: "info"}, "info warning library warned", False),
        ({DISABLE: "1"}, "warned", False),
        ({DISABLE: "1", EXCLUDE: "info, isEnabledFor"}, "info warned", True),
        ({DISABLE: "1", MODE: "warning=defer"}, "warning warned", False),
        ({DISABLE: "1", MODE: "defer"}, "info warning library warned", False),
        ({DISABLE: "1", EXCLUDE: "info", MODE: "info=drop"}, "warned", False),
        ({MODE: "native"}, "info warning library warned", True),
        ({MODE: "drop,error=defer"}, "library warned", False),
        ({MODE: "logger:library=drop,error=defer"}, "info warning warned", False),
        ({MODE: "logger:lib=drop"}, "info warning library warned", False),
        ({MODE: "warnings=drop"}, "info warning library", False),
    ],
)
def test_variables(monkeypatch, variables, kept, has_breaks):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    got = run(step, lambda: [(torch.ones(2),)], backend="eager")
    assert [message.split()[0] for message in got.messages if message] == kept.split()
    assert bool(got.breaks) == has_breaks


def test_layers_that_share_code_follow_their_own_logger_rules():
    def layer(logger, x):
        logger.info(logger.name)
        return x + 1

    compile_safe_log.install("logger:job.quiet=drop")
    names = ["job.loud", "job.quiet", "job.quiet.child", "job.other"]
    got = run(
        layer, lambda: [(logging.getLogger(n), torch.ones(1)) for n in names], backend="eager"
    )
    assert [message for message in got.messages if message] == ["job.loud", "job.other"]


def test_an_excluded_query_is_native():
    def guarded(x):
        y = x + 1
        return y * 2 if log.isEnabledFor(logging.INFO) else y

    compile_safe_log.install(disable_logs=True, exclude_methods="isEnabledFor")
    assert assert_faithful(guarded, why=EXCLUDE).breaks


def test_a_bad_variable_stops_the_first_compile(monkeypatch):
    monkeypatch.setenv(MODE, "defered")
    with pytest.raises(ValueError, match=f"{MODE}='defered'"):
        torch.compile(step, backend="eager")(torch.ones(1))


def test_methods_on_pytorchs_ignore_list_stay_ignored():
    config = torch._dynamo.config
    name = "ignore_logging_functions"
    name = name if hasattr(config, name) else "ignore_logger_methods"
    with config.patch({name: {logging.Logger.info}}):
        got = run(step, lambda: [(torch.ones(2),)], backend="eager", fullgraph=True)
    assert got.messages == ["warning", "library", "warned", ""]
