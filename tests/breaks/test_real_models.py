"""On a real model, the counter and TORCH_LOGS=graph_breaks name the same lines."""

import logging.handlers
import re

import pytest
import torch

from compile_safe_log import count_graph_breaks

transformers = pytest.importorskip("transformers")


@pytest.mark.slow
def test_gpt2_agrees_with_torch_logs(native_mode):
    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=2, n_head=2)
    model = torch.compile(transformers.GPT2LMHeadModel(config), backend="eager")
    tokens = torch.randint(32, (2, 4))
    torch_log = torch._logging.getArtifactLogger("torch._dynamo.symbolic_convert", "graph_breaks")
    seen = logging.handlers.BufferingHandler(capacity=1000)

    torch._logging.set_logs(graph_breaks=True)
    torch_log.addHandler(seen)
    try:
        with count_graph_breaks() as report:
            model(tokens, attention_mask=torch.ones_like(tokens), labels=tokens)
    finally:
        torch_log.removeHandler(seen)
        torch._logging.set_logs()

    text = "\n".join(record.getMessage() for record in seen.buffer)
    logged = {(name, int(line)) for name, line in re.findall(r"in user code at (.+):(\d+)", text)}
    assert {(item.filename, item.lineno) for item in report.breaks} == logged
    assert "logger.warning_once(" in [item.source for item in report.logging_breaks]
