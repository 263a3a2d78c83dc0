import pytest
import torch

import compile_safe_log


@pytest.fixture(autouse=True)
def default_mode_and_empty_cache():
    compile_safe_log.install()
    torch.compiler.reset()
    yield
    compile_safe_log.install()


@pytest.fixture
def native_mode():
    compile_safe_log.install("native")


@pytest.fixture(params=["native", "uninstalled"])
def without_deferral(request):
    if request.param == "native":
        compile_safe_log.install("native")
    else:
        compile_safe_log.uninstall()
