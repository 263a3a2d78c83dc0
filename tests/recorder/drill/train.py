"""A training script that knows nothing of the package.

Usage: train.py CASE CULPRIT plain|ddp|nccl
"""

import ctypes
import faulthandler
import logging
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from tqdm import tqdm

CASE, CULPRIT, STYLE = sys.argv[1], int(sys.argv[2]), sys.argv[3]
RANK, LAST = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]) - 1
IS_PACED = CASE.startswith(("slow", "even", "uneven", "frequent", "recompiles"))
STEPS, AT = 200 if IS_PACED else 12, 6
LONG = 14  # seconds, and more than `diagnose` waits
log = logging.getLogger("train")
if STYLE == "nccl":
    import like_nccl


def strikes(case, step):
    if (case, RANK, step) != (CASE, CULPRIT, AT):
        return False
    Path("struck").write_text(str(os.getpid()))
    return True


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, step):
        if strikes("worker", step):
            time.sleep(600)
        return torch.ones(4)


class SlowToSave:
    def __reduce__(self):
        time.sleep(LONG)
        return int, ()


def augment(step):
    if IS_PACED:
        is_slow = CASE.startswith(("slow", "uneven")) and RANK == CULPRIT
        time.sleep(0.15 * (float(CASE.split()[-1]) if is_slow else 1))
    if CASE == "recompiles" and RANK == CULPRIT:
        scale(torch.ones(step + 2))
    if step == AT and CASE == "poll":
        wait_for_batch() if not strikes("poll", step) else os.read(os.pipe()[0], 1)
    if CASE.startswith("watchdog") and strikes(CASE, step):
        time.sleep(600)
    if strikes("sleep", step):
        time.sleep(600)
    if strikes("busy", step):
        while True:
            step = sum(square(number) for number in range(100))
    if strikes("gil", step):
        ctypes.PyDLL(None).sleep(600)
    if strikes("sigstop", step):
        os.kill(os.getpid(), signal.SIGSTOP)
    if strikes("sigkill", step):
        os.kill(os.getpid(), signal.SIGKILL)
    if strikes("segfault", step):
        ctypes.string_at(0)
    if strikes("exception", step):
        raise ValueError("bad batch")
    if strikes("exit", step):
        sys.exit("the checkpoint is corrupt")


def wait_for_batch():
    while not Path("batch").exists():
        time.sleep(0.1)


def scale(batch):
    for _ in range(60):
        batch = batch.sin() * 2
    return batch


if CASE == "recompiles":
    torch._dynamo.config.recompile_limit = STEPS
    scale = torch.compile(scale, backend="aot_eager", dynamic=False)


def square(number):
    return number * number


def update(model, batch, step):
    model(batch).sum().backward()
    if STYLE == "plain":
        dist.all_reduce(model.weight.grad)
    elif STYLE == "nccl":
        is_odd = strikes("mismatch", step)
        collective = (
            (dist.reduce, model.weight.grad, RANK)
            if is_odd
            else (dist.all_reduce, model.weight.grad)
        )
        result = like_nccl.start(*collective)
        if (CASE, step) == ("dead link", AT):
            strikes(CASE, step)
            result = like_nccl.over_a_dead_link()
        # Only the first shows in a stack as a use of the device.
        result.item() if IS_PACED or CASE == "dead link" else result.float()


def score(batches):
    for number in range(batches):
        time.sleep(0.2)
        if CASE == "evaluation":
            log.info("scored batch %d", number)


def pass_along(batch, work=int):
    if RANK > 0:
        dist.recv(batch, RANK - 1)
    work()
    if RANK < LAST:
        log.info("stage %d sends", RANK)
        dist.send(batch, RANK + 1)
    else:
        log.info("loss %.1f", batch.sum())


def summarise():
    time.sleep(LONG)


def main():
    dist.init_process_group("gloo")
    model = torch.nn.Linear(4, 4, bias=False)
    if STYLE == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    workers = {"num_workers": 1, "multiprocessing_context": "fork"} if CASE == "worker" else {}
    loader = torch.utils.data.DataLoader(Data(), **workers)
    Path(f"started.{RANK}").touch()
    if CASE == "watchdog and faulthandler":
        faulthandler.enable()
    batches = tqdm(range(70)) if CASE == "bar" and RANK == CULPRIT else ()
    for step, batch in enumerate(loader):
        if step == 1 and CASE.startswith("watchdog") and RANK != CULPRIT:
            like_nccl.start_watchdog(timeout=6)
        if CASE.startswith("uneven pipeline"):
            pass_along(batch, lambda step=step: augment(step))
            update(model, batch, step)
            continue
        augment(step)
        if CASE == "pipeline":
            pass_along(batch)
        elif not strikes("skip", step):
            update(model, batch, step)
        if strikes("extra", step):
            update(model, batch, step)
        if RANK == 0:
            log.info("step %d", step)
        if CASE in ("rank 0 logs", "pipeline"):
            time.sleep(0.5)
        if step == AT and CASE in ("silence", "pipeline"):
            summarise() if RANK == CULPRIT else time.sleep(LONG)
        if step == AT and CASE == "checkpoint" and RANK == CULPRIT:
            torch.save(SlowToSave(), "model.pt")
        if RANK == CULPRIT and (CASE, step) == ("evaluation", AT):
            score(70)
        if RANK == CULPRIT and CASE == "frequent evaluation" and step % 15 == 0:
            score(10)
        for _ in batches if step == AT else ():
            time.sleep(0.2)
    dist.barrier()
    dist.destroy_process_group()


main()
