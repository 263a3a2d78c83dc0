"""Read back what a test has recorded."""

from compile_safe_log._ranks.reading.runs import find_run
from compile_safe_log._recorder.ring.reader import read_ring


def rings_in(folder):
    return [read_ring(file, last=10**6) for file in find_run(str(folder), None, "ring").files]


def ring_in(folder):
    [ring] = rings_in(folder)
    return ring
