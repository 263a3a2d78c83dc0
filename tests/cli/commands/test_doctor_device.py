import pytest
import torch
from cli.command_line import command, rows

CHECKS = "transfers", "CPU nodes", "capture"
NEED_A_GPU = "side stream", "reduce-overhead"


def has(result, name, state):
    return any(line.startswith(f"{name} {state} ") for line in rows(result.stdout))


@pytest.mark.slow
def test_the_cpu_stands_in_and_says_what_it_cannot_check(tmp_path):
    result = command(tmp_path, "doctor", "--device", "cpu")
    assert result.returncode == 0, result.stdout
    assert all(has(result, name, "ok") for name in CHECKS), result.stdout
    assert all(has(result, name, "not run") for name in NEED_A_GPU)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_on_a_gpu(tmp_path):
    result = command(tmp_path, "doctor", "--device", "cuda")
    assert all(has(result, name, "ok") for name in (*CHECKS, *NEED_A_GPU)), result.stdout


def test_without_a_gpu_cuda_is_refused(tmp_path):
    result = command(tmp_path, "doctor", "--device", "cuda", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    assert "cuda FAILED PyTorch sees no GPU. Use --device cpu." in rows(result.stdout)
