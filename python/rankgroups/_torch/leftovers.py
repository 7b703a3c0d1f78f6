"""What torch keeps of a step that was cut short, or of a world that has lost a rank.

Only modules that the program has imported can hold anything, so none is imported here.
"""

import functools
import gc
import sys
from collections.abc import Collection
from typing import Any, NoReturn

from rankgroups.errors import Error


def _loaded(name: str) -> Any:
    """One that another thread is still importing is incomplete, and holds nothing yet."""
    module = sys.modules.get(f"torch.distributed.{name}")
    return None if module and getattr(module.__spec__, "_initializing", False) else module


def _refuse(what: str, *_: object) -> NoReturn:
    raise Error(f"an abort has left {what} in the middle of a step; build it again after resume")


def drop_interrupted_steps(aborted: Collection[str]) -> None:
    """Resets what uses the groups of these names, or else has its next step raise."""
    if fsdp := _loaded("fsdp._fully_shard._fsdp_state"):
        for module, reference in list(_loaded("_composable_state")._module_state_mapping.items()):
            state = reference()
            if isinstance(state, fsdp.FSDPState) and state._is_root:
                _reset_fsdp(module, state, aborted)
    # A stage also remembers having exchanged shapes with its neighbours, unlike a new process's.
    if pipelining := _loaded("pipelining.stage"):
        for stage in gc.get_objects():
            if issubclass(type(stage), pipelining._PipelineStageBase):
                group = stage.group or _loaded("distributed_c10d").GroupMember.WORLD
                if group.group_name in aborted:
                    what = "this pipeline stage, with its schedule,"
                    stage.clear_runtime_states = functools.partial(_refuse, what)


def _reset_fsdp(module: Any, root: Any, aborted: Collection[str]) -> None:
    groups = [
        group
        for state in root._state_ctx.all_states
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        if group is not None
    ]
    meshes = {parameter._spmd_mesh for group in groups for parameter in group.fsdp_params}
    if not any(name in aborted for mesh in meshes for name in mesh._dim_group_names):
        return
    if hasattr(root, "_reset_iter_state"):
        root._reset_iter_state()
        # Before torch 2.15 that keeps the step's unreduced gradients, which the next would add to.
        for parameter in (each for group in groups for each in group.fsdp_params):
            parameter.sharded_param.grad = None
            if (whole := getattr(parameter, "_unsharded_param", None)) is not None:
                whole.grad = None
            if "unsharded_accumulated_grad" in vars(parameter):
                parameter.unsharded_accumulated_grad = None
    elif (
        root._training_state.name != "IDLE"
        or root._comm_ctx.post_forward_order
        or not all(group.is_sharded for group in groups)
    ):
        what = f"this {type(module).__name__}, which this torch cannot reset,"
        module.register_forward_pre_hook(functools.partial(_refuse, what), prepend=True)


def forget_peers() -> None:
    """Drops what every rank must have or else none, since a new process lacks it."""
    saver = _loaded("checkpoint._async_process_executor")
    if saver and saver._CHECKPOINT_PROCESS:
        # It has a world of its own, in which it may be waiting for the lost rank's.
        saver._CHECKPOINT_PROCESS._save_process.kill()
        saver._CHECKPOINT_PROCESS._save_process.join()
        saver._CHECKPOINT_PROCESS = None
    if planner := _loaded("checkpoint.planner"):
        for name, plans in vars(planner.SavePlanner).items():
            if name.startswith("_cached_"):
                plans.clear()


def forget_world() -> None:
    """Drops what still refers to the meshes and groups of a world that has been destroyed."""
    forget_peers()
    if tensors := _loaded("tensor"):
        _loaded("tensor._random")._rng_tracker = None
        tensors.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
        clear_natively = getattr(
            sys.modules["torch._C"], "_clear_DTensor_sharding_propagator_cache", None
        )
        if clear_natively:
            clear_natively()
        redistribute = _loaded("tensor._redistribute")
        redistribute._gen_transform_infos.cache_clear()
        getattr(redistribute, "_planner_cache", {}).clear()
    if meshes := _loaded("device_mesh"):
        meshes._mesh_resources.__init__()
    if symmetric := _loaded("_symmetric_memory"):
        getattr(symmetric, "_group_name_to_store", {}).clear()
    # The old model's memory is held by cycles.
    gc.collect()
