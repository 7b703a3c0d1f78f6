"""Two training steps of megatron-core's GPT on 8 CPU ranks, with TP 2 and PP 2."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import probe
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

LENGTH, WORDS = 8, 32


class OnCpu(torch.overrides.TorchFunctionMode):
    """megatron-core asks for a GPU throughout."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.type and len(args) == 1 and not kwargs:
            return function(*args).replace("torch.", "torch.cuda.")
        kwargs = kwargs or {}
        return function(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))


def forward(batches: Iterator[torch.Tensor], model: Any) -> tuple[torch.Tensor, Callable[..., Any]]:
    tokens = next(batches)
    positions = torch.arange(LENGTH)[None]
    mask = torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()
    return model(tokens, positions, mask, labels=tokens), lambda each: (each.mean(), {})


def train() -> list[list[float]]:
    config = TransformerConfig(
        num_layers=2,
        hidden_size=16,
        num_attention_heads=4,
        tensor_model_parallel_size=2,
        pipeline_model_parallel_size=2,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        attention_dropout=0.0,
        hidden_dropout=0.0,
        finalize_model_grads_func=finalize_model_grads,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        WORDS,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=True,
    )
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.01), [model])
    for _ in range(2):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(torch.randint(WORDS, (2, 1, LENGTH))),
            model=model,
            num_microbatches=2,
            seq_length=LENGTH,
            micro_batch_size=1,
        )
        optimizer.step()
        probe.suspend_if_asked()
    return probe.weights(model)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    probe.stall_if_withheld(dist.get_rank())
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=2, pipeline_model_parallel_size=2
    )
    tracker = tensor_parallel.get_cuda_rng_tracker()
    with (
        OnCpu(),
        mock.patch.multiple(
            torch.cuda,
            current_device=lambda: "cpu",
            synchronize=lambda: None,
            is_current_stream_capturing=bool,
            current_stream=mock.Mock(),
        ),
        mock.patch.object(tracker, "fork", return_value=contextlib.nullcontext()),
    ):
        weights = train()
    probe.save(weights)
    dist.destroy_process_group()
