"""`nox` runs all tests, the slow ones too, on each supported release of PyTorch and Python."""

import nox

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.error_on_missing_interpreters = True

MATRIX = {
    "torch-2.6": ("3.10", "2.6.0"),
    "torch-2.9": ("3.12", "2.9.1"),
    "torch-2.13": ("3.11", "2.13.0"),
    "torch-2.16": ("3.13", "2.16.*"),
    "python-3.14": ("3.14", "2.16.*"),
}


@nox.session
@nox.parametrize(
    "python,torch",
    list(MATRIX.values()),
    ids=list(MATRIX),
)
def tests(session: nox.Session, torch: str) -> None:
    session.install(f"torch=={torch}", "-e", ".[test]", env={"UV_COMPILE_BYTECODE": "1"})
    session.run("pytest", "-m", "", *(session.posargs or ["-n", "2"]))


@nox.session(python="3.11", default=False)
def installs(session: nox.Session) -> None:
    """Activation with no import, from a wheel, from git and from an editable install."""
    session.install("pip>=23.1", "torch==2.13.0", "wrapt")
    session.run("python", "tests/outside/installs.py")


@nox.session(default=False)
def drill(session: nox.Session) -> None:
    """Every fault of the flight recorder's drill, under torchrun."""
    session.install("torch==2.13.0", "-e", ".[test]")
    session.run(
        "python", "-m", "recorder.drill.drill", *session.posargs, env={"PYTHONPATH": "tests"}
    )


@nox.session(default=False)
def mpi(session: nox.Session) -> None:
    """Real launches on loopback. Needs Debian's openmpi-bin and mpich."""
    session.install("torch==2.13.0", "-e", ".[test]")
    session.run("pytest", "tests/ranks/identity/test_mpi.py", env={"REQUIRE_MPI": "1"})


@nox.session(default=False)
def capture(session: nox.Session) -> None:
    """Small programs with and without capture, each on every kind of console."""
    session.install("torch==2.13.0", "-e", ".[test]")
    session.run("pytest", "tests/ranks/capture", *session.posargs, env={"EVERY_CONSOLE": "1"})


@nox.session(default=False)
def writers(session: nox.Session) -> None:
    """The metric writers, with the libraries that are too slow for every run."""
    session.install("torch==2.13.0", "-e", ".[test]", "mlflow-skinny", "tensorboardX", "wandb")
    session.run(
        "pytest", "tests/dynamo/log_calls", "-m", "", "-k", "test_writers", *session.posargs
    )


@nox.session(python="3.11", default=False)
def vllm(session: nox.Session) -> None:
    """A real vLLM engine on the CPU. It needs Linux, `ip`, and the right to `unshare -n`."""
    session.install("torch==2.13.0", "wrapt")
    # Without their dependencies, which would bring in Ray and the CUDA libraries.
    session.install("--no-deps", "-r", "tests/serving/requirements.txt", ".")
    session.run("python", "tests/serving/drill.py", *session.posargs)
