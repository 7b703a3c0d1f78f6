"""DDP under Lightning's Trainer, which makes the world, and saves and loads the checkpoints."""

import lightning
import lightning_job
import probe
import supervisor
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader


class Model(lightning_job.Model):
    def on_before_backward(self, loss: torch.Tensor) -> None:
        if self.global_step % 2:
            supervisor.strike(self.current_epoch + 1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def train() -> list[list[float]]:
    lightning.seed_everything(0)
    model, data = Model(), DataLoader(torch.randn(16, 8), batch_size=2)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=supervisor.RANKS,
        strategy="ddp_find_unused_parameters_true",
        max_epochs=supervisor.STEPS,
        callbacks=ModelCheckpoint(supervisor.FOLDER, "{epoch}", save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    # Until the world is made, rank 0 may still be saving, and ranks could pick different files.
    trainer.strategy.setup_environment()
    trainer.fit(model, data, ckpt_path=max(supervisor.FOLDER.glob("*.ckpt"), default=None))
    return probe.weights(model)


if __name__ == "__main__":
    supervisor.supervise(train)
