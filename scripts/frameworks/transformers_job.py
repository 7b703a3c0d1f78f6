"""Three steps of the Transformers Trainer on a tiny random GPT-2."""

import os

import probe
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

if __name__ == "__main__":
    probe.stall_if_withheld(os.environ["RANK"])
    arguments = TrainingArguments(
        "output",
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=3,
        per_device_train_batch_size=2,
        save_strategy="no",
        report_to="none",
    )
    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2))
    texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (16, 8))]
    outcome = Trainer(model, arguments, train_dataset=texts).train()
    probe.save([outcome.training_loss, probe.weights(model)])
    torch.distributed.destroy_process_group()
