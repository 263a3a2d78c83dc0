"""The departures from eager code that docs/deferral.md lists and that no other test shows."""

import warnings

import pytest
import torch
import wrapt
from compile_support import journal, log, needs_torch, run

import compile_safe_log


@torch.library.custom_op("departures::say", mutates_args=())
def say(x: torch.Tensor) -> torch.Tensor:
    log.info("from the op")
    return x.clone()


say.register_fake(torch.empty_like)


def test_records_come_after_what_the_graph_itself_says():
    def step(x):
        log.info("before the op")
        return say(x)

    assert run(step).messages[:2] == ["before the op", "from the op"]
    assert run(step, backend="eager").messages[:2] == ["from the op", "before the op"]


def test_a_once_per_place_warning_comes_again_after_a_recompilation():
    def step(x):
        warnings.warn("old", stacklevel=1)
        return x + 1

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=False)
    with journal() as seen:
        warnings.simplefilter("default")
        for length in (1, 1, 2, 2):
            compiled(torch.ones(length))
    assert seen.messages == ["old", "old"]


@wrapt.decorator
def announced(wrapped, instance, args, kwargs):
    log.warning("deprecated")
    return wrapped(*args, **kwargs)


@announced
def double(x):
    return x * 2


@needs_torch("2.13")
@pytest.mark.parametrize("skipped", [double, lambda x: torch.nn.functional.softmax(x)])
def test_what_pytorch_skips_stays_skipped(skipped):
    def step(x):
        return skipped(x + 1)

    def later_messages(**options):
        messages = run(step, **options).messages
        return messages[messages.index("") + 1 : -1]

    assert later_messages()
    assert run(lambda x: log.info("on") or x + 1, backend="eager").decisions
    with_package = later_messages(backend="aot_eager")
    compile_safe_log.uninstall()
    assert with_package == later_messages(backend="aot_eager") == []


def test_autograd_sees_one_node_where_a_break_made_two():
    first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)

    @torch.compile(backend="aot_eager")
    def model(x):
        feature = first(x).tanh()
        main = feature.square().sum()
        log.debug("between the heads")
        return main, second(x).square().sum(), feature

    main, auxiliary, _ = model(torch.ones(2))
    main.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        auxiliary.backward()
    assert second.bias.grad.tolist() == [0, 0]
    main, _, feature = model(torch.ones(2))
    assert torch.autograd.grad(main, feature, allow_unused=True) == (None,)
