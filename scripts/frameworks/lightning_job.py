"""An epoch of DDP under Lightning's own launcher, which starts this script again."""

import os

import lightning
import probe
import torch
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return (self.layer(batch) - batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    probe.stall_if_withheld(os.environ.get("LOCAL_RANK", 0))
    lightning.seed_everything(0)
    model = Model()
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True
    )
    trainer.fit(model, DataLoader(torch.randn(16, 8), batch_size=2))
    probe.save(probe.weights(model))
