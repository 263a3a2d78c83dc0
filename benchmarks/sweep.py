"""Train every causal LM of transformers for two steps, shrunk: eagerly, with plain torch.compile,
and with the package. Count graphs, and compare records and losses.

python benchmarks/sweep.py                 all of them, in every set-up
python benchmarks/sweep.py --sample 20     a random sample, the same on every run
python benchmarks/sweep.py llama gpt2 --setups checkpointing

A set-up says whether gradient checkpointing is on, and whether this flag, off by default, is set:
torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint
"""

import argparse
import collections
import contextlib
import functools
import gc
import logging
import math
import multiprocessing
import os
import random
import sys

import torch
import transformers
from compiled import tables, worker
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as MODELS

import compile_safe_log

_SIZES = {
    1: "n_group topk_group n_groups",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_experts_per_tok num_experts_per_token top_k moe_topk",
    4: "num_attention_heads n_head n_heads num_heads num_key_value_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts zero_expert_num",
    8: "mamba_n_heads mamba_num_heads",
    16: "head_dim rotary_dim qk_rope_head_dim qk_nope_head_dim v_head_dim mamba_d_head "
    "mamba_head_dim mamba_headdim chunk_size mamba_chunk_size",
    32: "qk_head_dim attention_head_dim",
    64: "hidden_size n_embd d_model emb_dim embedding_size word_embed_proj_dim embedding_dim "
    "input_embedding_size output_embedding_size hidden_size_per_layer_input",
    128: "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim n_inner "
    "decoder_ffn_dim encoder_ffn_dim ffn_hidden_size expert_ffn_hidden_size attention_hidden_size "
    "mamba_d_ssm",
}
# What a model's default configuration leaves open, or what does not fit the sizes above.
_OWN_SETTINGS = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 4},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
}
_MOST_PARAMETERS = 100_000_000
_COLUMNS = ["model", "set-up", "plain: graphs", "package: graphs", "its breaks", "of them logging"]
_COLUMNS += ["records", "losses", "with hidden=defer"]
_SETUPS = ["default", "flag", "checkpointing", "checkpointing+flag"]
_RULES = {"package": "defer", "hidden": "defer,hidden=defer"}


def shrink(config: transformers.PretrainedConfig) -> None:
    values = vars(config)
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in values.items():
        if isinstance(value, transformers.PretrainedConfig):
            shrink(value)
        elif isinstance(value, list) and len(value) == layers:
            values[name] = [value[0], value[-1]]
        elif type(value) is float and ("dropout" in name or name.endswith(("pdrop", "layerdrop"))):
            values[name] = 0.0  # so that losses compare
    for size, names in _SIZES.items():
        values.update({name: size for name in names.split() if type(values.get(name)) is int})
    values.update(_OWN_SETTINGS.get(config.model_type, {}))


def train(name: str, way: str, setup: str, backend: str) -> dict:
    config = transformers.AutoConfig.for_model(name)
    shrink(config)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"{size:,} parameters after shrinking")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    if "checkpointing" in setup and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    ids = torch.randint(4, 100, (2, 16))
    sink, log = worker.Sink(), logging.getLogger("transformers")
    log.handlers, log.propagate, sink.kept = [sink], False, []
    if way in _RULES:
        compile_safe_log.install(_RULES[way])
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = "flag" in setup
    step = model if way == "eager" else torch.compile(model, backend=backend)
    losses = []
    with compile_safe_log.count_graph_breaks() as report:
        for _ in range(2):
            loss = step(input_ids=ids, labels=ids).loss
            loss.backward()
            losses.append(loss.item())
    return {
        "graphs": report.graphs,
        "is_whole": (report.graphs, report.breaks, report.fallbacks) == (1, [], []),
        "breaks": len(report.breaks),
        "logging": len(report.logging_breaks),
        "records": sink.kept,
        "losses": losses,
    }


def _train_quietly(*arguments) -> dict:
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        return train(*arguments)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}".strip().splitlines()[0][:80]}


def in_own_process(name: str, way: str, setup: str, backend: str, timeout: int) -> dict:
    """So that no `warning_once` has been spent, and no crash ends the sweep."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            return pool.apply_async(_train_quietly, (name, way, setup, backend)).get(timeout)
        except multiprocessing.TimeoutError:
            return {"error": f"no answer in {timeout} s"}


def delivered(eager: dict, run: dict) -> str:
    common = collections.Counter(eager["records"]) & collections.Counter(run["records"])
    extra = len(run["records"]) - common.total()
    return f"{common.total()}/{len(eager['records'])}" + f", {extra} WRONG" * bool(extra)


def row(eager: dict, plain: dict, package: dict, hidden: dict | None = None):
    graphs = [str(run.get("error") or run["graphs"]) for run in (plain, package)]
    if "error" in package:
        return [*graphs, *["-"] * 5]
    breaks = str(package["breaks"]), str(package["logging"])
    pairs = zip(eager["losses"], package["losses"], strict=True)
    losses = "same" if all(math.isclose(*pair, rel_tol=1e-3) for pair in pairs) else "DIFFER"
    shown = "-"
    if hidden is not None:
        shown = hidden.get("error") or f"{delivered(eager, hidden)}, graphs: {hidden['graphs']}"
    return [*graphs, *breaks, delivered(eager, package), losses, shown]


def train_each_way(name: str, setup: str, backend: str, timeout: int) -> dict[str, dict]:
    """Return each way's run, or only eager's if that fails."""
    run = functools.partial(in_own_process, name, setup=setup, backend=backend, timeout=timeout)
    runs = {"eager": run("eager")}
    if "error" in runs["eager"]:
        return runs
    runs.update(plain=run("plain"), package=run("package"))
    # The library hides some lines from the compiler, with or without the package.
    expected = runs["eager"]["records"]
    if len(runs["package"].get("records", expected)) < len(expected):
        runs["hidden"] = run("hidden")
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", help="model types, such as llama")
    parser.add_argument("--sample", type=worker.positive, metavar="N")
    parser.add_argument("--setups", nargs="+", choices=_SETUPS, default=_SETUPS)
    parser.add_argument("--backend", default="eager", help="the default is enough to count graphs")
    parser.add_argument("--timeout", type=worker.positive, default=300, metavar="SECONDS")
    args = parser.parse_args()
    if unknown := [name for name in args.models if name not in MODELS]:
        parser.error(f"{unknown[0]!r} is none of: {', '.join(MODELS)}")
    names = sorted(args.models or MODELS)
    if args.sample:
        names = sorted(random.Random(0).sample(names, len(names))[: args.sample])

    worker.warm_up("cpu", args.backend)
    rows, left_out = [], []
    totals = {setup: collections.Counter() for setup in args.setups}
    for number, name in enumerate(names, start=1):
        print(f"[{number}/{len(names)}] {name}", file=sys.stderr, flush=True)
        with contextlib.suppress(ImportError):  # the eager run reports it
            getattr(transformers, MODELS[name])  # imported once, for all that are forked
        gc.freeze()  # or each child copies all that its collector looks at
        for setup, total in totals.items():
            runs = train_each_way(name, setup, args.backend, args.timeout)
            if "error" in runs["eager"]:
                left_out.append(f"- {name}, {setup}: {runs['eager']['error']}")
                continue
            total.update(["models", *(way for way, run in runs.items() if run.get("is_whole"))])
            rows.append([name, setup, *row(**runs)])
            print("   ", " | ".join(rows[-1]), file=sys.stderr, flush=True)
    print(tables.table(_COLUMNS, rows))
    print("\nOne graph and no break:")
    for setup, total in totals.items():
        print(
            f"- {setup}: {total['plain']} plain, {total['package']} with the package, "
            f"out of {total['models']}"
        )
    if left_out:
        print("\nLeft out, because eager code fails on the shrunk model:\n", *left_out, sep="\n")


if __name__ == "__main__":
    main()
