"""Run under torchrun: each scenario trains with and without log lines, and saves what it saw."""

import datetime
import logging
import traceback

import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard

import compile_safe_log

log = logging.getLogger("job")
log.propagate = False


class Keep(logging.Handler):
    def __init__(self):
        super().__init__()
        self.messages = []

    def emit(self, record):
        self.messages.append(record.getMessage())


class Block(torch.nn.Module):
    def __init__(self, index, logs):
        super().__init__()
        self.name, self.logs, self.linear = f"block {index}", logs, torch.nn.Linear(512, 512)

    def forward(self, x):
        y = self.linear(x).tanh()
        if self.logs and self.logs != "layers":
            log.info(f"{self.name} {tuple(y.shape)} mean {y.mean().item():.3f}")
            log.debug("%s top %.3f", self.name, y.max())
            if (x > 99).any():  # on one rank only
                log.warning("%s got %.0f", self.name, x.max().item())
        if self.logs == "and repairs" and (x > 99).any():
            log.error("%s clamps", self.name)
            y = self.linear(x.clamp(max=1)).tanh()
        return y


class Model(torch.nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = torch.nn.ModuleList(blocks)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def train(wrap, logs, compile):
    torch.manual_seed(0)
    blocks = Model(Block(index, logs) for index in range(4))
    model = wrap(blocks, compile)
    if logs == "layers":
        compile_safe_log.log_layers(model, every=2)
    torch.manual_seed(dist.get_rank())
    results = []
    for rows in (3, 4, 5):
        batch = torch.randn(rows, 512)
        batch[0, 0] = 100 * (dist.get_rank() == 1 and rows == 4)
        loss = model(batch).square().sum()
        loss.backward()
        results.append(loss.detach())
        with torch.no_grad():
            for parameter in blocks.parameters():
                parameter -= 1e-4 * parameter.grad
    weights = (parameter.detach() for parameter in blocks.parameters())
    return results + [w.to_local() if isinstance(w, DTensor) else w for w in weights]


def ddp(logs, compile):
    def wrap(model, compile):
        # Buckets this small make Dynamo split the graph at each layer.
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        return compile(model, dynamic=True)

    return train(wrap, logs, compile)


def fsdp2(logs, compile):
    from torch.distributed.fsdp import fully_shard

    def wrap(model, compile):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for block in model.blocks:
            block.forward = compile(block.forward, fullgraph=True, dynamic=True)
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    return train(wrap, logs, compile)


def dtensors(logs, compile):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    def step(sharded, partial):
        doubled = partial * 2
        if logs:
            log.debug("%s %s", sharded + 1, doubled)
            log.info("%s %s", sharded.to_local().tolist(), doubled.placements)
        return (sharded * 3).to_local(), doubled.to_local()

    local = torch.tensor([1.0, 2.0]) + dist.get_rank()
    tensors = [DTensor.from_local(local.clone(), mesh, [how]) for how in (Shard(0), Partial())]
    compiled = compile(step, fullgraph=True)
    return [*compiled(*tensors), *compiled(*tensors)]


def collective_in_an_argument(logs, compile):
    from torch.distributed._functional_collectives import all_reduce

    def step(x):
        if logs:
            log.debug("total %.1f", all_reduce(x, "sum", dist.group.WORLD).sum())
            log.info("text")
        return x + 1

    compiled = compile(step, fullgraph=True)
    return [compiled(torch.ones(2) * n) for n in range(3)]


def observe(scenario, logs, is_compiled):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    log.handlers[:] = [Keep()]
    counter = CompileCounterWithBackend("aot_eager")

    def compile(function, **options):
        return torch.compile(function, backend=counter, **options) if is_compiled else function

    results = scenario(logs, compile)
    breaks = len(torch._dynamo.utils.counters["graph_break"])  # DDP has some of its own
    messages = log.handlers[0].messages
    return {"results": results, "log": messages, "graphs": counter.frame_count, "breaks": breaks}


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=180))
    log.setLevel(logging.DEBUG if dist.get_rank() == 0 else logging.INFO)
    seen = {}
    for scenario in (ddp, fsdp2, dtensors, collective_in_an_argument):
        try:
            seen[scenario.__name__] = {
                "eager": observe(scenario, True, False),
                "deleted": observe(scenario, False, True),
                "compiled": observe(scenario, True, True),
            }
        except Exception:
            seen[scenario.__name__] = traceback.format_exc()
    for scenario in (ddp, fsdp2) if torch.__version__ >= "2.9" else ():
        seen[scenario.__name__]["repairs"] = [
            observe(scenario, "and repairs", is_compiled) for is_compiled in (False, True)
        ]
    layers = logging.getLogger("compile_safe_log.layers")
    layers.parent = log
    for scenario in (ddp, fsdp2) if torch.__version__ >= "2.13" else ():
        seen[scenario.__name__]["layers"] = [
            observe(scenario, "layers", on) for on in (False, True)
        ]
    torch.save(seen, f"rank{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()
