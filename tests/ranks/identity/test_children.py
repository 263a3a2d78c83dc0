"""Children of `multiprocessing` log as their parent has set up."""

import subprocess
import sys
from pathlib import Path

import pytest
import wrapt
from ranks.rank_jobs import TIMEOUT, logged, python, records, script

import compile_safe_log

RANKS_AND_WORKERS = """
    import torch
    log.info("imported")

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 1
        def __getitem__(self, index):
            log.info("worker")
            return 0

    def work(index):
        print(f"<rank {index}>")
        if index:
            options = {"num_workers": 1, "multiprocessing_context": "spawn"}
            list(torch.utils.data.DataLoader(Data(), **options))

    if __name__ == "__main__":
        options = {"format": "json", "flight_recorder": 9, "capture_output": True}
        compile_safe_log.setup_logging("logs", **options)
        torch.multiprocessing.spawn(work, nprocs=2)
"""


@pytest.mark.slow
def test_the_ranks_of_mp_spawn_and_their_spawned_workers(tmp_path):
    done = python(tmp_path, script(tmp_path, RANKS_AND_WORKERS))
    logs = tmp_path / "logs"
    assert {rank: sorted(texts) for rank, texts in logged(logs).items()} == {
        0: ["imported"],
        1: ["imported", "imported", "worker"],
    }
    printed = {
        rank: [each["message"] for each in found if each["logger"] == "stdout"]
        for rank, found in records(logs).items()
    }
    assert printed == {0: ["<rank 0>"], 1: ["<rank 1>"]}
    assert (done.stdout, done.stderr.count("imported")) == ("<rank 0>\n", 1)
    out = python(tmp_path, "-m", "compile_safe_log", "diagnose", "logs").stdout
    assert out.startswith("No fault found (ranks 0-1: exited)")


WORKERS = """
    import multiprocessing
    logging.basicConfig(level="ERROR", filename=Path(__file__).with_name("own.txt"))

    def work(message):
        if message:
            log.info(message)

    def start(message):
        child = multiprocessing.get_context(sys.argv[1]).Process(target=work, args=(message,))
        child.start()
        child.join()
        assert child.exitcode == 0

    if __name__ == "__main__":
        start("before")
        compile_safe_log.setup_logging("logs", format="json", run_id="a", flight_recorder=9)
        os.chdir("logs")
        start("during")
        start(None)
        compile_safe_log.teardown_logging()
        start("after")
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_worker_finds_a_package_that_is_not_installed(tmp_path, method):
    homes = [str(Path(module.__file__).parents[1]) for module in (compile_safe_log, wrapt)]
    path = tmp_path / script(tmp_path, WORKERS)
    path.write_text(f"import sys; sys.path += {homes}\n{path.read_text()}")
    words = [sys.executable, "-S", path, method]
    subprocess.run(words, cwd=tmp_path, env={"RANK": "3"}, check=True, timeout=TIMEOUT)
    assert logged(tmp_path / "logs") == {3: ["during"]}
    assert (tmp_path / "own.txt").read_text() == "INFO:job:during\n"
    assert len(list(tmp_path.glob("logs/rank3.*.log"))) == 2  # a silent worker makes no file
