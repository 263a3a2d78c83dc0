"""Start a real vLLM engine in several ways, and compare it with its eager mode: `nox -s vllm`.

With `--time WIDTH LAYERS`, time decoding with and without a NaN guard and a disabled line instead.
vLLM connects outward unless told not to, so it runs in a network namespace with only loopback.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ISOLATED = "unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "-"
VARIABLES = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_V2_MODEL_RUNNER": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "COMPILE_SAFE_LOG_ACTIVATE": "1",
    "COMPILE_SAFE_LOG_STRICT": "1",
}
SPAWNED = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
PROMPTS = list(range(20)), [7, 3, 9]


@contextlib.contextmanager
def engine(folder, layer, how="compiled", **variables):
    """Yield a function from a prompt to the tokens, the records and the CPU time."""
    own = {"DRILL_LAYER": layer, "DRILL_RECORDS": f"{folder}/{layer}.log"}
    env = os.environ | VARIABLES | own | {"VLLM_CACHE_ROOT": f"{folder}/{layer}"} | variables
    command = *ISOLATED, sys.executable, Path(__file__).with_name("engine.py"), folder, how
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, env=env, text=True, bufsize=1, stderr=errors, **pipes) as process,
    ):

        def decode(prompt):
            print(prompt, file=process.stdin)
            for line in process.stdout:
                if line.startswith("ANSWER"):
                    return json.loads(line.removeprefix("ANSWER"))
            errors.seek(0)
            raise RuntimeError(errors.read()[-4000:])

        yield decode
        process.communicate()


def answers(folder, *args, **variables):
    with engine(folder, *args, **variables) as decode:
        return [decode(prompt)[:2] for prompt in PROMPTS]


def compare(folder):
    eager = answers(folder, "talkative", "eager")
    assert {"a batch of 20", "one token, at an even position"} <= set(eager[0][1]), eager
    # In eager mode there is no warm-up to use the once-only line up.
    eager = [[tokens, [r for r in records if "warming" not in r]] for tokens, records in eager]
    silent = [[tokens, []] for tokens, _ in eager]
    for name, expected, variables in [
        ("a cold cache", eager, {}),
        ("a spawned worker, with that cache", eager, SPAWNED),
        ("drop, over that cache", silent, SPAWNED | {"COMPILE_SAFE_LOG_MODE": "drop"}),
        ("without AOT", eager, {"VLLM_USE_AOT_COMPILE": "0"}),
    ]:
        got = answers(folder, "talkative", **variables)
        assert got == expected, f"{name}: expected {expected}, got {got}"
        print(f"{name}: eager's tokens and records", flush=True)
    try:
        answers(folder, "raising")
    except RuntimeError as error:
        assert "Let the branch only log" in str(error), error
        print("a guard that raises beside attention: the error says what to write")
    else:
        raise AssertionError("a graph that fills the KV cache ran ahead of a guard")


def time_decoding(folder, rounds=100):
    with engine(folder, "layer") as plain, engine(folder, "quiet") as guarded:
        turns = [[decode([7])[2] for decode in (plain, guarded)] for _ in range(rounds + 3)][3:]
    low, median, high = statistics.quantiles(second / first for first, second in turns)
    milliseconds = statistics.median(first for first, _ in turns) * 1000 / 8
    print(f"{milliseconds:.1f} ms a token; with the lines {median:.3f} ({low:.2f}-{high:.2f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", nargs=2, type=int, metavar=("WIDTH", "LAYERS"))
    args = parser.parse_args()
    width, layers = args.time or (128, 2)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 256}
    config |= {
        "hidden_size": width,
        "intermediate_size": width * 8 // 3,
        "num_hidden_layers": layers,
    }
    config |= {"num_attention_heads": width // 64, "max_position_embeddings": 64}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        (time_decoding if args.time else compare)(folder)


if __name__ == "__main__":
    main()
