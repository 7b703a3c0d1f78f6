"""megatron-core's GPT with TP 2. The argument is the number of pipeline stages, 1 or 2."""

import contextlib
import sys
from collections.abc import Iterator
from unittest import mock

import probe
import supervisor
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
from megatron_training import LENGTH, WORDS, OnCpu, forward

SIZES = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": int(sys.argv[1])}


def microbatches(step: int) -> Iterator[torch.Tensor]:
    seed = torch.Generator().manual_seed(10 * step + parallel_state.get_data_parallel_rank())
    yield torch.randint(WORDS, (1, LENGTH), generator=seed)
    supervisor.strike(step)
    yield torch.randint(WORDS, (1, LENGTH), generator=seed)


def train() -> list[list[float]]:
    parallel_state.destroy_model_parallel()
    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(**SIZES)
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=16,
        num_attention_heads=4,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        attention_dropout=0.0,
        hidden_dropout=0.0,
        finalize_model_grads_func=finalize_model_grads,
        **SIZES,
    )
    gpt = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        WORDS,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=True,
    )
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.01), [model])
    last, saved = supervisor.load()
    if saved:
        gpt.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    for step in range(last + 1, supervisor.STEPS + 1):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=microbatches(step),
            model=model,
            num_microbatches=2,
            seq_length=LENGTH,
            micro_batch_size=1,
        )
        optimizer.step()
        supervisor.save(step, {"model": gpt.state_dict(), "optimizer": optimizer.state_dict()})
    dist.destroy_process_group()
    return probe.weights(model)


if __name__ == "__main__":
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
        supervisor.supervise(train)
