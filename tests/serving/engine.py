"""One vLLM engine on a Llama with random weights. `drill.py` starts it, and says what to put in it.

For each line on stdin it decodes, and prints the tokens, the records and its CPU time.
It does not import the package, so that COMPILE_SAFE_LOG_ACTIVATE must do that in each process.
"""

import json
import logging
import os
import sys
import time
from pathlib import Path

import missing_kernels
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.logger import init_logger
from vllm.model_executor.models import llama

# A spawned worker runs all of this too, up to `main`.
missing_kernels.supply()
log, RECORDS = init_logger("drill"), Path(os.environ["DRILL_RECORDS"])
log.addHandler(logging.FileHandler(RECORDS))
log.setLevel(logging.INFO)
layer = llama.LlamaDecoderLayer.forward


def talkative(self, positions, hidden_states, residual):
    states, residual = layer(self, positions, hidden_states, residual)
    log.warning_once("said while warming up")
    log.info("from position %d", positions[0].item())
    if len(states) > 16:
        log.warning("a batch of %d", len(states))
    elif states.size(0) == 1 and positions[0] % 2 == 0:
        log.warning("one token, at an even position")
    return states, residual


def quiet(self, positions, hidden_states, residual):
    states, residual = layer(self, positions, hidden_states, residual)
    log.debug("mean %.4f", states.mean())
    if states.isnan().any():
        log.error("NaN")
    return states, residual


def raising(self, positions, hidden_states, residual):
    states, residual = layer(self, positions, hidden_states, residual)
    if states.isnan().any():
        log.error("NaN")
        raise FloatingPointError
    return states, residual


llama.LlamaDecoderLayer.forward = globals()[os.environ["DRILL_LAYER"]]
ModelRegistry.register_model("LlamaForCausalLM", llama.LlamaForCausalLM)


def main(folder, how):
    sizes = {"max_model_len": 64, "max_num_batched_tokens": 64, "max_num_seqs": 1}
    engine = LLM(
        folder,
        load_format="dummy",
        dtype="float32",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=1 << 26,
        enforce_eager=how == "eager",
        compilation_config={"custom_ops": ["none"]},
        **sizes,
    )
    sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    for line in sys.stdin:
        seen, started = len(RECORDS.read_text().splitlines()), time.process_time()
        (answer,) = engine.generate(
            {"prompt_token_ids": json.loads(line)}, sampling, use_tqdm=False
        )
        seconds, records = time.process_time() - started, RECORDS.read_text().splitlines()[seen:]
        print("\nANSWER", json.dumps([answer.outputs[0].token_ids, records, seconds]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
