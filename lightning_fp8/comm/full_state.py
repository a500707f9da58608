"""Turns sharded state into the state that one device would have, and back."""

import copy
from collections.abc import Mapping
from typing import Any, cast

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_fp8.comm.ranks import disagreement


def model_state(model: nn.Module, gathered: bool) -> dict[str, Any]:
    """`state_dict()`. If `gathered`, rank 0 gets whole CPU tensors and the others empty ones."""
    state = model.state_dict()
    seen: dict[tuple, Any] = {}  # so that tied weights are stored once
    for name, value in state.items():
        if isinstance(value, DTensor):
            local = value.to_local()
            key = local.untyped_storage(), local.storage_offset(), value.shape, value.stride()
            if key not in seen:
                seen[key] = _gather(value) if gathered else value
            state[name] = seen[key]
    return state


def gather_optimizer(optimizer: Optimizer) -> dict[str, Any]:
    """`state_dict()` with whole CPU tensors on rank 0, and empty ones on the other ranks."""
    state = optimizer.state_dict()
    per_param = {
        index: {name: _gather(value) for name, value in entries.items()}
        for index, entries in sorted(state["state"].items())
    }
    return {**state, "state": per_param}


def gather_leftovers(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Makes whole any shards that hooks and callbacks put into a checkpoint."""
    counts = {
        key: count
        for key, entry in checkpoint.items()
        if (count := sum(isinstance(leaf, DTensor) for leaf in tree_leaves(entry)))
    }
    if by_rank := disagreement(counts):
        raise RuntimeError(
            f"The ranks put different sharded tensors into the checkpoint: {by_rank}. Each holds "
            "only a part, so add them on every rank, and not on rank 0 alone."
        )
    return checkpoint | {key: tree_map_only(DTensor, _gather, checkpoint[key]) for key in counts}


def shard_model_state(state: Mapping[str, Any], model: nn.Module) -> Mapping[str, Any]:
    """`state`, with this rank's shard wherever `model` has a shard."""
    sharded: Any = copy.copy(state)  # keeps the module versions that `state_dict()` attaches
    for name, target in model.state_dict().items():
        if name in state:
            sharded[name] = _shard_like(state[name], target)
    return sharded


def shard_optimizer_state(state: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    indices = (index for group in state["param_groups"] for index in group["params"])
    live = (param for group in optimizer.param_groups for param in group["params"])
    # If the counts differ, `load_state_dict` says so.
    params = dict(zip(indices, live, strict=False))
    per_param = {
        index: {name: _shard_like(value, params.get(index)) for name, value in entries.items()}
        for index, entries in state["state"].items()
    }
    return {**state, "state": per_param}


def _gather(value: Any) -> Any:
    if isinstance(value, DTensor):
        joined = whole(value).detach()
        # A copy, since the gathered tensor can be a view of a padded one, or the live shard.
        return (joined if dist.get_rank() == 0 else joined.new_empty(0)).to("cpu", copy=True)
    return value.detach() if isinstance(value, Tensor) else value


def whole(value: Tensor) -> Tensor:
    if not isinstance(value, DTensor):
        return value
    return cast(DTensor, value.to(value.device_mesh.device_type)).full_tensor()


def _shard_like(value: Any, target: Any) -> Any:
    if isinstance(value, DTensor):
        if (
            isinstance(target, DTensor)
            and value.device_mesh == target.device_mesh
            and value.placements == target.placements
        ):
            return value
        value = whole(value)
    if not (isinstance(target, DTensor) and isinstance(value, Tensor) and value.ndim):
        return value
    mesh = target.device_mesh
    placements = target.placements if value.shape == target.shape else [Replicate()] * mesh.ndim
    return distribute_tensor(value, mesh, placements, src_data_rank=None)
