"""A Lightning module whose whole training step, with its metrics and its NaN guard, is one graph.

python examples/lightning_metrics.py FOLDER
"""

import argparse
import logging
from pathlib import Path

import lightning
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader

import compile_safe_log  # noqa: F401

log = logging.getLogger("train")


class Autoencoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.Linear(8, 4), nn.Linear(4, 8)

    def on_train_start(self) -> None:
        self.writer = self.logger.experiment

    def training_step(self, batch: torch.Tensor, index: int) -> torch.Tensor:
        if batch.isnan().any():
            log.warning("batch %d holds a NaN", index)
        batch = batch.nan_to_num()
        code = self.encoder(batch).tanh()
        loss = (self.decoder(code) - batch).square().mean()
        self.log("loss", loss)
        self.log_dict({"peak": code.abs().max()})
        self.writer.add_scalar("activations/mean", code.mean(), self.global_step)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train(folder: Path, backend: str | None = "inductor") -> None:
    torch.manual_seed(0)
    data = torch.randn(160, 8)
    data[5 * 16, 0] = torch.nan
    model = Autoencoder()
    if backend:
        model.training_step = torch.compile(model.training_step, backend=backend, fullgraph=True)
    trainer = lightning.Trainer(
        max_epochs=1,
        accelerator="cpu",
        logger=TensorBoardLogger(folder, name="", version=""),
        log_every_n_steps=1,
        enable_checkpointing=False,
    )
    trainer.fit(model, DataLoader(data, batch_size=16))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the event file is written")
    train(parser.parse_args().folder)
