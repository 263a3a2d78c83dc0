"""Plant a fault in pretrained GPT-2, and let `log_layers` name the layer and draw its growth.

python examples/first_nan.py layers.png

It needs transformers and matplotlib, and downloads the model (550 MB).
"""

import argparse
import logging
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import compile_safe_log

TEXT = "A run that diverges gives no sign of where it began, unless somebody watches each layer."


def train(model: torch.nn.Module, ids: torch.Tensor, picture: Path, backend: str) -> None:
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    faulty = model.transformer.h[7].mlp.c_proj.weight
    with compile_safe_log.log_layers(model, every=1, include="*.mlp") as layers:
        for step in range(24):
            if step >= 12:
                faulty.detach().mul_(2 if step < 21 else torch.inf)  # the fault
            optimizer.zero_grad()
            compiled(ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
    layers.plot(picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("picture", type=Path, help="where the heat map is saved")
    parser.add_argument("--backend", default="aot_eager")
    args = parser.parse_args()
    logging.getLogger("compile_safe_log.layers").setLevel(logging.WARNING)
    torch.manual_seed(0)
    name = "openai-community/gpt2"
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    train(AutoModelForCausalLM.from_pretrained(name).train(), tokens, args.picture, args.backend)
