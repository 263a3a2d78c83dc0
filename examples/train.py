"""Train a small compiled model that logs as real ones do. It knows nothing of compile_safe_log.

compile-safe-log compare examples/train.py
"""

import argparse
import logging

import torch
from torch import nn

log = logging.getLogger("train")


class Block(nn.Module):
    def __init__(self, width: int, index: int) -> None:
        super().__init__()
        self.log = log.getChild(f"block{index}")
        self.norm = nn.LayerNorm(width)
        self.linear = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        update = self.linear(self.norm(x)).relu()
        self.log.debug("largest activation %s", update.max())
        if not update.isfinite().all():
            self.log.warning("%d values are not finite", (~update.isfinite()).sum())
        return x + update


class Model(nn.Module):
    def __init__(self, width: int = 32, depth: int = 4) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, index) for index in range(depth))
        self.head = nn.Linear(width, 1)

    def forward(self, x: torch.Tensor, target: torch.Tensor, step: int) -> torch.Tensor:
        if target.dim() == 1:
            log.warning("target has no feature dimension; adding one")
            target = target.unsqueeze(1)
        for block in self.blocks:
            x = block(x)
        loss = nn.functional.mse_loss(self.head(x), target)
        log.info(f"step {step}: loss {loss.item():.4f}")
        return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument(
        "--backend", default="aot_eager", help="inductor is faster, but needs a C++ compiler"
    )
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s")

    torch.manual_seed(0)
    model = torch.compile(Model(), backend=args.backend)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(args.steps):
        x = torch.randn(16, 32)
        optimizer.zero_grad()
        model(x, x.mean(dim=1), step).backward()
        optimizer.step()


if __name__ == "__main__":
    main()
