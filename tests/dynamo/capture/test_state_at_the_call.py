"""A deferred call sees the program's state as it was at its own place."""

import collections
import dataclasses
import io
import logging
import types

import pytest
import torch
from compile_support import assert_deferred, assert_faithful, journal, log, needs_torch, run

import compile_safe_log

PHASE = "idle"


@dataclasses.dataclass
class Box:
    content: object = None


class World:
    def reset(self):
        global PHASE
        PHASE = "idle"
        self.box, self.table, self.items, self.members = Box(0), {"a": 1}, [1], {1}
        self.queue, self.values = collections.deque([1]), self.table.values()

    def __repr__(self):
        return f"{PHASE} {vars(self)}"


world = World()


def set_global(x):
    global PHASE
    PHASE += "!"


def set_new_object(x):
    world.box.content = inner = Box([1])
    log.info("made")
    inner.content.append(x.shape[0])


CHANGES = [
    set_global,
    set_new_object,
    lambda x: setattr(world.box, "content", x * 2),
    lambda x: world.table.update(a=2, b=x.shape),
    lambda x: world.table.pop("a", None),
    lambda x: world.items.append(x + 1),
    lambda x: world.items.insert(0, 5),
    lambda x: world.members.add(2),
    lambda x: world.queue.appendleft(2),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_filter_and_an_argument_see_each_change_in_its_place(change):
    log.addFilter(lambda record: vars(record).update(world=repr(world)) or True)

    def step(x):
        log.info("before")
        change(x)
        log.info("between %s", world)
        change(x + 1)
        return x + 1

    one_batch = lambda: [(torch.ones(2),)]  # noqa: E731
    assert_deferred(step, one_batch, reset=world.reset, after=lambda y: (y, repr(world)))


def test_a_record_factory_and_a_filter_that_come_after_compiling():
    context = {"layer": None}

    def step(x):
        context["layer"] = "attention"
        log.info("text")
        context["layer"] = None
        return x + 1

    usual = logging.getLogRecordFactory()

    def factory(*args, **kwargs):
        record = usual(*args, **kwargs)
        record.made_in = context["layer"]
        return record

    compiled = torch.compile(step, backend="eager", fullgraph=True)
    compiled(torch.ones(1))
    log.addFilter(lambda record: vars(record).update(filtered_in=context["layer"]) or True)
    logging.setLogRecordFactory(factory)
    try:
        with journal() as seen:
            compiled(torch.ones(1))
    finally:
        logging.setLogRecordFactory(usual)
    assert (seen.records[0].made_in, seen.records[0].filtered_in) == ("attention", "attention")


def test_a_handlers_level_stream_and_formatter():
    usual, side, loud = io.StringIO(), io.StringIO(), logging.Formatter("%(message)s!")
    log.addHandler(handler := logging.StreamHandler(usual))

    def step(x):
        handler.level = logging.ERROR
        log.info("hidden")
        handler.level, handler.stream, handler.formatter = 0, side, loud
        log.info("aside")
        handler.stream, handler.formatter = usual, None
        log.info("usual")
        return x + 1

    torch.compile(step, backend="eager", fullgraph=True)(torch.ones(1))
    assert (usual.getvalue(), side.getvalue()) == ("usual\n", "aside!\n")


def test_two_arguments_that_become_one_object():
    def step(x, changed, logged):
        changed.content = "new"
        log.info("%s", logged)
        return x + 1

    def calls():
        same = Box("old")
        return [(torch.ones(1), Box("old"), Box("old")), (torch.ones(1), same, same)]

    assert_deferred(step, calls, graphs=2)


def test_what_a_deferred_function_adds_to_a_list_of_the_frames_is_kept_in_order():
    events = []

    @compile_safe_log.deferred
    def note(text):
        events.append(text)
        log.info(text)

    def step(x):
        note("first")
        events.append("second")
        note("third")
        events.append("fourth")
        return x + 1

    assert_deferred(step, graphs=2, reset=events.clear, after=lambda y: (y, " ".join(events)))


def test_a_tensor_that_is_stored_for_a_while_sends_no_gradient_back():
    box = Box()

    def step(x):
        box.content = x.log()
        log.info("text")
        box.content = None
        return x.sum(), x

    def calls():
        return [(torch.zeros(1, requires_grad=True),)]

    assert_deferred(step, calls, backend="aot_eager", after=lambda pair: torch.autograd.grad(*pair))


@pytest.mark.parametrize(
    "update",
    [
        lambda box, x: box.content.data.add_(x),
        lambda box, x: torch._foreach_add_([box.content], [x]),
        lambda box, x: torch.batch_norm(
            x.expand(2, 3), None, None, box.content, x.clone(), True, 0.5, 1e-5, False
        ),
    ],
)
def test_an_object_whose_tensor_the_graph_changes_after_the_call(update):
    box = Box()

    def after_the_call(x):
        log.info("%s", box)
        update(box, x)
        return x + 1

    def before_the_call(x):
        update(box, x)
        log.info("%s", box)
        return x + 1

    options = {"reset": lambda: box.__init__(torch.zeros(3))}
    assert_faithful(after_the_call, why="changes later", **options)
    assert_deferred(before_the_call, **options)


def test_an_object_that_comes_to_hold_the_changed_tensor():
    def step(x, box):
        log.info("%s", box)
        return x.mul_(2) + 1

    def calls():
        x = torch.ones(2)
        return [(torch.ones(2), Box(torch.ones(2))), (x, Box(x))]

    assert_faithful(step, calls, why="changes later")


@needs_torch("2.9")
def test_a_function_that_the_frame_has_stored_matters_only_if_it_is_replaced_again():
    box = Box()

    def stays(x):
        box.content = lambda: 1
        log.warning("text")
        return x + 1

    def goes(x):
        y = stays(x)
        box.content = None
        return y

    assert_deferred(stays)
    assert_faithful(goes, why="cannot be copied")
    assert run(goes, backend="eager", fullgraph=True).messages == ["text", ""] * 2


def test_text_that_the_program_keeps_is_made_before_its_list_changes():
    def step(x):
        log.info("begin")
        items = [x + 1]
        text = f"{items}"
        items.append(x)
        return text

    assert run(step, backend="eager").results == run(step).results


def test_the_departures_that_the_manual_lists():
    """A frame does not see what its handlers have done, and a filter sees a tensor's last value."""
    seen, weight = types.SimpleNamespace(count=0, weight=None), torch.zeros(1)
    log.addFilter(lambda _: vars(seen).update(count=seen.count + 1, weight=weight.item()) or True)

    def step(x):
        log.info("text")
        weight.add_(1)
        return x + seen.count

    assert torch.compile(step, backend="eager", fullgraph=True)(torch.zeros(1)).item() == 0
    assert vars(seen) == {"count": 1, "weight": 1}
