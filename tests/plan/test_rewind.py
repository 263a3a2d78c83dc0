"""Hiding the frame's writes and making them again, with others writing in between."""

import collections
import random
import types

import pytest

from compile_safe_log._plan.rewind import ABSENT, Rewind, store


class Slotted:
    __slots__ = ("value",)


@pytest.mark.parametrize("make", [types.SimpleNamespace, Slotted, lambda: type("Kind", (), {})])
def test_an_attribute_is_hidden_and_comes_back_as_the_same_object(make):
    owner, final = make(), [1]
    rewind = Rewind(("attribute", owner, "value"))
    owner.value = final
    rewind.hide()
    assert not hasattr(owner, "value")
    store("attribute", owner, "value", "for a while")
    assert owner.value == "for a while"
    rewind.restore(0)
    assert owner.value is final


def test_a_place_that_is_named_twice_keeps_its_final_value():
    owner = types.SimpleNamespace(value=0)
    rewind = Rewind(("attribute", owner, "value"), ("item", vars(owner), "value"))
    owner.value = 1
    rewind.hide()
    rewind.restore_rest()
    assert owner.value == 1


def test_items_and_members_are_deleted_and_put_back():
    table, members = {"a": 1}, {"a"}
    rewind = Rewind(("item", table, "a"), ("member", members, "a"))
    table.clear(), members.clear()
    rewind.hide()
    assert (table, members) == ({"a": 1}, {"a"})
    store("member", members, "b", True), store("item", table, "gone", ABSENT)
    rewind.restore_rest()
    assert (table, members) == ({}, {"b"})


@pytest.mark.parametrize("make", [list, collections.deque])
def test_appends_are_in_eagers_order_whatever_others_append_or_clear(make):
    for seed in range(200):
        dice = random.Random(seed)
        turns = [dice.choice(["frame", "frame", "append", "clear"]) for _ in range(6)] + ["frame"]
        made = [object() for _ in turns]
        real, eager = make(["old"]), make(["old"])
        rewind = Rewind(("contents", real, None))
        real.extend(item for turn, item in zip(turns, made, strict=True) if turn == "frame")
        rewind.hide()
        length = 1
        for turn, item in zip(turns, made, strict=True):
            for each in (eager, real) if turn != "frame" else (eager,):
                each.clear() if turn == "clear" else each.append(item)
            if turn == "frame":
                rewind.restore(0) if item is made[-1] else rewind.splice(0, length, item)
                length += 1
            assert real == eager, turns
