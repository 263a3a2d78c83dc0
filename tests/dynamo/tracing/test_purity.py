"""What each kind of op is taken to do, checked against what it does."""

import operator

import pytest
import torch
import torch.nn.functional as F

from compile_safe_log._dynamo.tracing import purity
from compile_safe_log._dynamo.tracing.purity import Effect


@torch.library.custom_op("purity::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@pytest.mark.parametrize(
    ("target", "options", "effect"),
    [
        *(
            (it, {}, Effect.HARMLESS)
            for it in (operator.add, torch.sin, "isnan", "sum", torch.norm)
        ),
        *((it, {}, Effect.PURE) for it in (operator.floordiv, "index_select", torch.div, F.relu)),
        *((it, {}, Effect.READS) for it in (torch.rand_like, F.dropout, "multinomial")),
        *((it, {}, Effect.WRITES_FIRST) for it in (operator.iadd, "add_", torch.ops.aten.copy_)),
        (torch.ops.purity.opaque.default, {}, Effect.READS),
        (torch.add, {"out": object()}, Effect.UNKNOWN),
        (F.relu, {"inplace": True}, Effect.UNKNOWN),
        (F.embedding, {"max_norm": 1.0}, Effect.UNKNOWN),
        *((it, {}, Effect.UNKNOWN) for it in (torch.batch_norm, "backward", "no_such", print)),
    ],
)
def test_the_effect_of_an_op(target, options, effect):
    assert purity.effect_of(target, (), options) is effect


def test_no_method_that_is_taken_to_be_pure_writes_or_draws():
    tried = 0
    for name in dir(torch.Tensor):
        if name.startswith("_") or purity.effect_of(name) > Effect.PURE:
            continue
        for count in range(3):
            operands = [torch.tensor([[0.25, 0.5], [0.75, 1.0]]) for _ in range(count + 1)]
            state = torch.get_rng_state()
            try:
                getattr(operands[0], name)(*operands[1:])
            except Exception:
                continue
            tried += 1
            assert not any(operand._version for operand in operands), name
            assert torch.equal(torch.get_rng_state(), state), name
    assert tried > 200


def node_for(target, *examples):
    graph = torch.fx.Graph()
    args = [it if type(it) is int else graph.placeholder(f"p{n}") for n, it in enumerate(examples)]
    for arg, example in zip(args, examples, strict=True):
        getattr(arg, "meta", {})["example_value"] = example
    return graph.create_node(
        "call_method" if type(target) is str else "call_function", target, tuple(args)
    )


def test_arithmetic_on_sizes_is_harmless_unless_its_divisor_may_change():
    size = 4.0  # anything but a tensor
    assert purity.effect_of_node(node_for(operator.floordiv, size, 2)) is Effect.HARMLESS
    assert purity.effect_of_node(node_for(operator.floordiv, size, size)) is Effect.PURE
    assert purity.effect_of_node(node_for(operator.truediv, size, size)) is Effect.PURE


def test_an_update_writes_its_first_operand_and_an_unknown_op_all_of_them():
    first, second = torch.ones(1), torch.zeros(1)
    assert purity.written_by(node_for("add", first, second), {}) == []
    assert purity.written_by(node_for("add_", first, second), {}) == [first]
    assert purity.written_by(node_for(print, first, second), {}) == [first, second]


def test_an_op_that_fails_on_its_shapes_is_found_out():
    assert purity.works_on_examples(node_for("max", torch.ones(2)))
    assert not purity.works_on_examples(node_for("max", torch.ones(0)))
