import compileall
import gc
import os
import shutil
import signal

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("compile_support")

# Set before torch is imported, here and in the processes that tests start.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

# The developer's own settings must not decide what the tests see.
for name in list(os.environ):
    if name.startswith("COMPILE_SAFE_LOG_") or name in (
        "DISABLE_LOGS_WHILE_COMPILING",
        "LOGGER_METHODS_TO_EXCLUDE_FROM_DISABLE",
    ):
        del os.environ[name]
# Else the error boundary would hide every bug.
os.environ["COMPILE_SAFE_LOG_STRICT"] = "1"

# Property tests try the same examples on each run, and a busy machine does not fail them.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the processes that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionstart(session):
    # Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the source anew.
    if not hasattr(session.config, "workerinput"):
        compileall.compile_dir(session.config.rootpath / "src", quiet=1)


def pytest_collection_modifyitems(items):
    gc.freeze()  # else each collection walks all that the test modules have imported
    if not any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++"))):
        for item in items:
            if "inductor" in item.name:
                item.add_marker(pytest.mark.skip(reason="Inductor needs a C++ compiler"))
