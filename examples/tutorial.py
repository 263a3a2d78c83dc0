"""Train a small character model, alone or under torchrun. It has the bugs of docs/tutorial.md."""

import logging
import os

import torch
import torch.distributed as dist
from torch import nn

log = logging.getLogger("train")
TEXT = b"To be, or not to be, that is the question: whether 'tis nobler in the mind to"
LENGTH, WIDTH, PAD = 8, 16, 0


class FeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        hidden = self.up(x).relu()
        if hidden.max() > 100:
            log.warning("activation of %.1f", hidden.max())
        return x + self.down(hidden)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(x).chunk(3, dim=-1)
        scores = (query @ key.T / WIDTH**0.5).masked_fill(~visible, -torch.inf)
        return x + scores.softmax(dim=-1) @ value


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(128, WIDTH), nn.Linear(WIDTH, 128)
        self.layers = nn.ModuleList([FeedForward(), Attention(), FeedForward()])

    def forward(self, ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if targets.max() >= 128:
            raise ValueError("the text is not ASCII")
        visible = (ids != PAD).expand(LENGTH, LENGTH).tril()
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, visible)
        loss = nn.functional.cross_entropy(self.head(x), targets, ignore_index=PAD)
        log.info(f"loss {loss.item():.1f}")
        return loss


def batches(rank: int, world_size: int):
    """Yield this rank's share of the text, in pieces of equal length."""
    size = LENGTH + 1
    for start in range(rank * size, len(TEXT), world_size * size):
        piece = torch.tensor(list(TEXT[start : start + size].rjust(size, bytes([PAD]))))
        yield piece[:-1], piece[1:]


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    torch.manual_seed(0)
    model = torch.compile(Model(), backend="aot_eager")  # needs no C++ compiler
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for ids, targets in batches(rank, world_size):
        loss = model(ids, targets)
        if loss.isnan():
            log.warning("skipping a bad batch")
            continue
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if world_size > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
