"""What is a leaf, and what bytecode is known to do."""

import dis
import functools
import logging
import sys
import types

import pytest

from compile_safe_log._policy import bytecode, families, leaves


def test_a_library_is_one_row(monkeypatch):
    library = types.ModuleType("beacon")
    exec("class Beacon:\n def flash(self, text): pass", vars(library))
    monkeypatch.setitem(sys.modules, "beacon", library)
    row = families.Family(
        "beacon", packages=("beacon",), classes=("beacon:Beacon",), methods=("flash",)
    )
    monkeypatch.setattr(leaves, "FAMILIES", (*families.FAMILIES, row))

    class Custom(library.Beacon):
        def flash(self, text):
            pass

    assert leaves.method_leaf(library.Beacon(), "flash").rule_names == ("beacon",)
    assert leaves.method_leaf(Custom(), "flash") is None


@pytest.mark.parametrize("name", ["info", "isEnabledFor", "_log"])
def test_a_method_is_no_leaf_if_anything_that_it_goes_through_is_replaced(name):
    original = getattr(logging.Logger, name)
    wrapper = functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs))
    logger = type("Changed", (logging.Logger,), {name: wrapper})("changed")
    assert leaves.method_leaf(logging.Logger("plain"), "info")
    assert leaves.method_leaf(logger, "info") is None
    assert leaves.method_leaf(logging.LoggerAdapter(logger, {}), "info") is None or name == "info"


def test_an_unknown_opcode_gives_no_answer(monkeypatch):
    code = (lambda: None).__code__
    assert bytecode.only_returns(code, None) is True
    assert bytecode.only_returns((lambda x: x).__code__, None) is False
    *start, load, end = dis.get_instructions((lambda x: x).__code__)
    listing = [*start, load._replace(opname="LOAD_SOMETHING_NEW"), end]
    monkeypatch.setattr(dis, "get_instructions", lambda _: listing)
    assert bytecode.only_returns(code, None) is None
    listing[-2] = load._replace(opname="LOAD_COMMON_CONSTANT", argval=None)  # as from Python 3.15
    assert bytecode.only_returns(code, None) is True
