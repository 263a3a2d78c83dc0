"""A training script that knows nothing of the package. Usage: train.py CASE CULPRIT plain|ddp"""

import ctypes
import logging
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

CASE, CULPRIT, STYLE = sys.argv[1], int(sys.argv[2]), sys.argv[3]
RANK, LAST = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]) - 1
STEPS, AT = 12, 6
LONG = 14  # seconds, and more than `diagnose` waits
log = logging.getLogger("train")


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


def square(number):
    return number * number


def update(model, batch):
    model(batch).sum().backward()
    if STYLE == "plain":
        dist.all_reduce(model.weight.grad)


def pass_along(batch):
    if RANK > 0:
        dist.recv(batch, RANK - 1)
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
    for step, batch in enumerate(loader):
        augment(step)
        if CASE == "pipeline":
            pass_along(batch)
        elif not strikes("skip", step):
            update(model, batch)
        if strikes("extra", step):
            update(model, batch)
        if RANK == 0:
            log.info("step %d", step)
        if CASE in ("rank 0 logs", "pipeline"):
            time.sleep(0.5)
        if step == AT and CASE in ("silence", "pipeline"):
            summarise() if RANK == CULPRIT else time.sleep(LONG)
        if step == AT and CASE == "checkpoint" and RANK == CULPRIT:
            torch.save(SlowToSave(), "model.pt")
    dist.barrier()
    dist.destroy_process_group()


main()
