"""How `compare` verifies records. The programs here do without torch, and so start quickly."""

import pytest
from cli.command_line import command, rows, write

from compile_safe_log._cli.records import Record, first_difference

HEAD = """\
import logging, os, random, threading
log = logging.getLogger("job")
mode = os.environ["COMPILE_SAFE_LOG_MODE"]
"""


def differ(one, other, tolerance=1e-3):
    runs = [[Record("main", True, "a.py", 1, "INFO job", message)] for message in (one, other)]
    return bool(first_difference(*runs, "ab", tolerance))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("loss 0.6931471824645996", "loss 0.6931472420692444"),
        ("loss 0.69", "loss 0.70"),
        ("mean 1.2e-08", "mean -3e-09"),
        ("tensor([1., 2.], grad_fn=<MulBackward0>)", "tensor([1.0000, 2.0000])"),
        ("tensor([ 0.5000, -0.0000],\n       requires_grad=True)", "tensor([0.5000, 0.0000])"),
        ("<Model at 0x7f3a2c1d9e50>", "<Model at 0x7f99aa001230>"),
        ("at 2026-01-01T23:59:59.123, eta 0:01:02", "at 2026-01-02T00:00:07.9, eta 0:00:15"),
        ("in 12.5s, 3 it/s, step_time=0.25", "in 80 ms, 41.5 it/s, step_time=1.5e-03"),
        ("at 1767225600.25, tokens/s: 10.5", "at 1767225699.5, tokens/s: 99.5"),
    ],
)
def test_rounding_addresses_and_times_are_allowed_for(one, other):
    assert not differ(one, other) and not differ(other, one)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("done with step 10000.", "done with step 10001."),
        ("loss 0.69", "loss 0.71"),
        ("lr 0.001", "lr 0.002"),
        ("lr 1e-05", "lr 2e-05"),
        ("loss 0.5", "loss nan"),
        ("max 0.9 min 0.1", "max 0.5 min 0.1"),
        ("timestep 5", "timestep 6"),
        ("5 steps", "6 steps"),
        ("tensor([1., 2.])", "tensor([1., 2., 3.])"),
        ("up", "down"),
    ],
)
def test_nothing_else_is(one, other):
    assert differ(one, other) and differ(other, one)


def compare(folder, source, *flags):
    write(folder / "job.py", HEAD, source)
    result = command(folder, "compare", *flags, "job.py")
    return result.returncode, rows(result.stdout.partition("\nRecords\n")[2])


def test_a_difference_in_order_is_shown_and_fails_only_when_asked(tmp_path):
    source = """\
        log.error("start")
        for word in sorted("ab", reverse=mode == "defer"):
            log.error("then %s", word)
        """
    expected = [
        "defer does not log the same as native.",
        "The first difference is in record 2:",
        "native job.py:6 ERROR job: then a",
        "defer job.py:6 ERROR job: then b",
    ]
    assert compare(tmp_path, source) == (0, expected)
    assert compare(tmp_path, source, "--check") == (3, expected)


def test_eager_code_stands_in_where_native_fails_and_a_worker_is_heard(tmp_path):
    source = """\
        assert mode != "native" or os.environ["TORCHDYNAMO_DISABLE"]
        if os.fork():
            os.wait()
        elif mode == "native":
            log.error("lost %d", "no number")
        """
    status, lines = compare(tmp_path, source)
    assert status == 0
    assert lines[2:4] == [
        "eager job.py:8 in child1 ERROR job: lost %d (TypeError)",
        "defer (no more records)",
    ]


THREADS = """\
for word in sorted("ab", reverse=mode == "defer"):
    thread = threading.Thread(target=log.error, args=(word,))
    thread.start(), thread.join()
"""


@pytest.mark.parametrize(
    ("source", "flags", "cause"),
    [
        ("log.error('%x', random.getrandbits(64))", (), "two runs in native mode differ."),
        ("log.debug('unheard')", (), "the program wrote no record through `logging`."),
        # These two find no difference, but that proves nothing.
        (THREADS, (), "nothing was compiled."),
        ("log.error(1 + len(mode) / 99)", ("--tolerance=0.02",), "nothing was compiled."),
    ],
    ids=["no seed", "no records", "threads", "tolerance"],
)
def test_what_cannot_be_told_does_not_pass(tmp_path, source, flags, cause):
    status, lines = compare(tmp_path, source, "--check", *flags)
    assert (status, lines[0]) == (3, f"Cannot tell whether defer logs the same, because {cause}")


@pytest.mark.parametrize("word", ["nan", "-1", "1%"])
def test_a_bad_tolerance_is_refused(tmp_path, word):
    result = command(tmp_path, "compare", f"--tolerance={word}", "job.py")
    assert result.returncode == 2 and f"{word!r} is not from 0 to below 1" in result.stderr
