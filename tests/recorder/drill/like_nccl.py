"""Make gloo behave as NCCL does towards the host, for a drill with no GPU.

A collective returns at once, the rank blocks at its next use of the device, and a watchdog aborts
from a thread that Python does not know. What PyTorch's own recorder says of it is real.
"""

import _thread
import ctypes
import functools
import time
import types

from compile_safe_log._recorder.watch import collectives

collectives._COUNTS_ONLY_COLLECTIVES["gloo"] = True  # true of a job with no sends and receives
_last_call = [time.monotonic()]


def start(collective, *arguments):
    """Return a stand-in for the result, whose methods block in C."""
    _last_call[0] = time.monotonic()
    work = collective(*arguments, async_op=True)
    return types.SimpleNamespace(item=work.wait, float=work.wait)


def over_a_dead_link():
    return types.SimpleNamespace(item=functools.partial(time.sleep, 600))


def start_watchdog(timeout):
    def watch():
        while time.monotonic() - _last_call[0] < timeout:
            time.sleep(0.1)
        libc = ctypes.CDLL(None)
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None)

    _thread.start_new_thread(watch, ())
