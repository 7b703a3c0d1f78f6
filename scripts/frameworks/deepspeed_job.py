"""Three steps of DeepSpeed. The argument is "pipeline" or "zero3"."""

import sys

import deepspeed
import probe
import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule
from torch.nn.functional import mse_loss

CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}},
}


def main(mode: str) -> None:
    deepspeed.init_distributed("gloo")
    probe.stall_if_withheld(dist.get_rank())
    torch.manual_seed(0)
    layers = [torch.nn.Linear(8, 8) for _ in range(4)]
    torch.manual_seed(dist.get_rank())
    batches = iter([(torch.randn(2, 8), torch.randn(2, 8)) for _ in range(6)])

    if mode == "pipeline":
        model = PipelineModule(layers, num_stages=2, loss_fn=mse_loss)
        config = {**CONFIG, "gradient_accumulation_steps": 2}
        engine, *_ = deepspeed.initialize(model=model, config=config)
        losses = [engine.train_batch(batches).item() for _ in range(3)]
    else:
        config = {**CONFIG, "zero_optimization": {"stage": 3, "reduce_bucket_size": 1000}}
        engine, *_ = deepspeed.initialize(model=torch.nn.Sequential(*layers), config=config)
        losses = []
        for _ in range(3):
            inputs, targets = next(batches)
            loss = mse_loss(engine(inputs), targets)
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
    probe.save(losses)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
