"""Unchanged models and training libraries."""

import importlib.util
import logging
import re

import pytest
import torch
from compile_support import assert_deferred, journal, python, run
from torch._dynamo.eval_frame import _debug_get_cache_entry_list

import compile_safe_log

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def propagate(monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    logging.Logger.warning_once.cache_clear()


def gpt2():
    torch.manual_seed(0)
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(**SMALL, **dropout, bos_token_id=1, eos_token_id=2)
    return transformers.GPT2LMHeadModel(config)


def tokens():
    return torch.arange(16).reshape(2, 8)


@pytest.mark.slow
def test_gpt2_trains_in_one_graph_and_warns_once():
    model = gpt2()

    def step(ids):
        return model(ids, attention_mask=torch.ones_like(ids), labels=ids).loss

    def gradient(loss):
        return loss.detach(), torch.autograd.grad(loss, model.lm_head.weight)

    options = {"reset": logging.Logger.warning_once.cache_clear, "after": gradient}
    got = assert_deferred(step, lambda: [(tokens(),)] * 2, backend="aot_eager", **options)
    assert ["loss_type" in message for message in got.messages] == [True, False, False]


def test_the_trainer_with_torch_compile(tmp_path):
    pytest.importorskip("accelerate")

    def train(**options):
        arguments = transformers.TrainingArguments(
            output_dir=tmp_path,
            max_steps=3,
            per_device_train_batch_size=2,
            use_cpu=True,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
            **options,
        )
        row = tokens()[0]
        rows = [{"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row}] * 6
        logging.Logger.warning_once.cache_clear()
        with journal() as seen:
            loss = transformers.Trainer(gpt2(), arguments, train_dataset=rows).train().training_loss
        return loss, [entry for entry in seen.entries if "loss_type" in entry[1]]

    expected = train()
    with pytest.MonkeyPatch.context() as patch, compile_safe_log.count_graph_breaks() as report:
        for name in ("BACKEND", "MODE"):  # the Trainer sets these, and does not clear them
            patch.setenv(f"ACCELERATE_DYNAMO_{name}", "")
            patch.delenv(f"ACCELERATE_DYNAMO_{name}")
        loss, entries = train(torch_compile=True, torch_compile_backend="aot_eager")
    assert entries == expected[1] != []
    assert loss == pytest.approx(expected[0])
    assert report.graphs > 0
    assert [item for item in report.breaks if item.is_logging] == []


@pytest.mark.parametrize("name", ["Bert", "Llama", "DistilBert", "GPTNeoX", "Qwen2", "Electra"])
@pytest.mark.slow
def test_a_model_that_does_not_log_gets_the_same_graph_and_guards(name):
    config = getattr(transformers, f"{name}Config")(**SMALL)
    config.update({"intermediate_size": 32, "num_key_value_heads": 2, "use_cache": False})
    model = getattr(transformers, f"{name}Model")(config).eval()
    model(tokens())

    def step(ids):
        return model(ids)[0]

    def compile_once():
        got = run(step, lambda: [(tokens(),)], backend="eager")
        guards = [
            # The lines of the guard tree, less its timings, comments and addresses.
            re.sub(r"\s+#.*|0x[0-9a-f]+|\d{9,}(_c\d+)?|(?<=builtins_dict___)\d+", "", line)
            for entry in _debug_get_cache_entry_list(step.__code__)
            for line in str(entry.guard_manager).splitlines()
            if "latency" not in line
        ]
        assert [d for d in got.decisions if d.mode != "native"] == []
        return [graph.code for graph in got.graphs], sorted(guards)

    ours = compile_once()
    compile_safe_log.uninstall()
    stock = compile_once()
    assert ours[0] == stock[0]
    assert ours[1] == stock[1]
    assert ours[0]
    assert len(ours[1]) > 100


DEEPSPEED = """
    import {imports}, torch
    from deepspeed.utils import log_dist, logger
    from torch._dynamo.testing import CompileCounter

    def step(x):
        y = x + 1
        logger.warning(f"said warning {{y.sum().item()}}")
        logger.warning_once("said once")
        log_dist("said everywhere", level=30)
        logger.error("said error")
        return y * 2

    counter = CompileCounter()
    compiled = torch.compile(step, backend=counter)
    for _ in range(2):
        compiled(torch.ones(1))
    print("said graphs", counter.frame_count)
"""


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
@pytest.mark.parametrize(
    ("imports", "disable", "exclude", "said"),
    [
        (
            "deepspeed, compile_safe_log",
            "0",
            "",
            "warning once everywhere error warning everywhere error graphs=1",
        ),
        ("compile_safe_log, deepspeed", "1", "", "graphs=1"),
        ("deepspeed, compile_safe_log", "1", "error, isEnabledFor", "error error graphs=2"),
    ],
)
def test_deepspeeds_logger_and_variables(tmp_path, imports, disable, exclude, said):
    variables = {
        "DISABLE_LOGS_WHILE_COMPILING": disable,
        "LOGGER_METHODS_TO_EXCLUDE_FROM_DISABLE": exclude,
        "DS_ACCELERATOR": "cpu",
    }
    output = python(tmp_path, DEEPSPEED.format(imports=imports), **variables).stdout
    assert re.findall(r"said (\S+)", output.replace("graphs ", "graphs=")) == said.split()
