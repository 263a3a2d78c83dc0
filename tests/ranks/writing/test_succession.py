"""Workers come anew in every epoch, and the folder does not grow with them."""

import pytest
from ranks.rank_jobs import command, logged, python, script

EPOCHS = """
    import multiprocessing
    def set_up(**options):
        options = {"format": "json", "console_ranks": "none", "flight_recorder": 9, **options}
        compile_safe_log.setup_logging("logs", run_id="a", **options)
    def epochs(count, work):
        for epoch in range(count):
            fork = multiprocessing.get_context("fork")
            workers = [fork.Process(target=work, args=(2 * epoch + each,)) for each in (0, 1)]
            [each.start() for each in workers], [each.join() for each in workers]
"""


@pytest.mark.parametrize(("ending", "most_rings"), [("pass", 1), ("os._exit(0)", 6)])
def test_no_record_is_lost_and_the_files_stay_few(tmp_path, ending, most_rings):
    body = f"""
    def work(number):
        log.info(number)
        {ending}
    set_up()
    epochs(10, work)
    """
    python(tmp_path, script(tmp_path, EPOCHS + body))
    logs = tmp_path / "logs"
    assert sorted(map(int, logged(logs)[0])) == list(range(20))
    assert len(list(logs.glob("*.log"))) <= 6  # the rank's, two at work and three that are spared
    assert 1 <= len(list(logs.glob("*.ring"))) <= most_rings
    assert len(list(logs.glob(".launches/0/helpers-0/*"))) <= 10


def test_max_bytes_and_backup_count_bound_all_workers_together(tmp_path):
    body = """
    set_up(max_bytes=1000, backup_count=1)
    epochs(20, lambda number: log.info("%d %s", number, "x" * 300))
    """
    python(tmp_path, script(tmp_path, EPOCHS + body))
    sizes = [path.stat().st_size for path in tmp_path.glob("logs/*.log")]
    assert len(sizes) <= 1 + 5 * 2 and max(sizes) <= 1000
    assert {"38", "39"} <= {text.split()[0] for text in logged(tmp_path / "logs")[0]}


def test_the_ring_of_a_worker_that_has_just_failed_stays(tmp_path, capsys):
    body = """
    set_up()
    epochs(3, lambda number: log.info(1 / (number - 2)))
    """
    python(tmp_path, script(tmp_path, EPOCHS + body))
    assert "ZeroDivisionError" in command(capsys, "diagnose", tmp_path / "logs")[1]


def test_a_worker_that_turns_out_to_be_a_rank_takes_no_other_records_along(tmp_path):
    body = """
    def become_rank(number):
        log.info("not yet")
        os.environ.update(RANK=str(number + 1), WORLD_SIZE="3")
        log.info("rank")
    set_up()
    # Workers that overlap leave five files, so both of the next two inherit one.
    both = multiprocessing.get_context("fork").Barrier(2)
    epochs(3, lambda _: (log.info("worker"), both.wait()))
    epochs(1, become_rank)
    epochs(4, lambda _: log.info("worker"))
    """
    python(tmp_path, script(tmp_path, EPOCHS + body))
    logs = tmp_path / "logs"
    assert logged(logs)[0].count("worker") == 14 and logged(logs)[1] == logged(logs)[2] == ["rank"]
    assert len(list(logs.glob("rank[12].*.ring"))) == 2


def test_a_helper_program_is_a_worker_too_and_a_worker_with_a_folder_of_its_own_is_not(tmp_path):
    body = """
    import subprocess
    set_up()
    log.info("here")
    if len(sys.argv) == 1:
        subprocess.run([sys.executable, __file__, "helper"], check=True)
        epochs(1, lambda _: compile_safe_log.setup_logging("own", flight_recorder=9))
    """
    python(tmp_path, script(tmp_path, EPOCHS + body))
    assert logged(tmp_path / "logs") == {0: ["here", "here"]}
    assert [len(list(tmp_path.glob(f"{name}/*.ring"))) for name in ("logs", "own")] == [1, 2]
