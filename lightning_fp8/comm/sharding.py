"""Shards a model with FSDP2, block by block."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from lightning_fp8.comm import stand_in
from lightning_fp8.comm.meta_init import MetaInitialiser
from lightning_fp8.comm.sharded_model import ShardedModel
from lightning_fp8.comm.sharding_options import Options
from lightning_fp8.comm.units import Unit
from lightning_fp8.nn.blocks import find_blocks
from lightning_fp8.nn.patterns import Named, match_modules, stacks_of

_ATTRIBUTE = "_fp8_sharding"


class _Root(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.module = model

    def forward(self) -> None:
        raise NotImplementedError("It is entered and left, and never called.")


def shard(
    model: nn.Module,
    mesh: DeviceMesh,
    device: torch.device,
    options: Options,
    to_be_loaded: Collection[str] = (),
) -> ShardedModel:
    """Shards rank 0's weights over `mesh`, unless that is done already.

    Tensors on the meta device need an initialiser, unless their names are in `to_be_loaded`.
    """
    layout = {
        "blocks": options.blocks,
        "shard_size": mesh.shape[-1],
        "cpu_offload": options.cpu_offload,
    }
    if is_sharded(model):
        sharded, earlier = vars(model)[_ATTRIBUTE]
        _check_unchanged(model, earlier, layout)
        return sharded
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ValueError(
                f"Parameter {name!r} is lazy. Run the model once before it is sharded."
            )
    blocks, initialiser = _choose_blocks(model, options), MetaInitialiser(model, to_be_loaded)
    offload = CPUOffloadPolicy(device.type != "cpu") if options.cpu_offload else OffloadPolicy()

    def shard_one(module: nn.Module) -> Unit:
        """One unit at a time is whole on the device."""
        initialiser.fill(module, device)
        _copy_from_rank_zero(module, device)
        scalars = {param for param in module.parameters() if param.ndim == 0}
        originals = {
            n: p for n, p in module.named_parameters() if p.ndim and not isinstance(p, DTensor)
        }
        fully_shard(
            module, mesh=mesh, reshard_after_forward=False, offload_policy=offload,
            ignored_params=scalars,
        )  # fmt: skip
        for name, original in originals.items():
            _succeed(original, module.get_parameter(name))
        return Unit(module, is_root=isinstance(module, _Root))

    stacks = [[shard_one(block) for _, block in stack] for stack in stacks_of(blocks)]
    sharded = ShardedModel(model, shard_one(_Root(model)), stacks, device)
    vars(model)[_ATTRIBUTE] = sharded, layout
    return sharded


def is_sharded(model: nn.Module) -> bool:
    return _ATTRIBUTE in vars(model)


def check_groups(groups: Iterable[dict[str, Any]]) -> None:
    if any(p.ndim and not isinstance(p, DTensor) for group in groups for p in group["params"]):
        raise ValueError(
            "The optimizer holds parameters that are not the sharded model's, so it would not "
            "train the model. Sharding replaces the parameter objects: collect them from the "
            "module inside configure_optimizers(), and not in __init__ or setup(). In your own "
            "loop, put all that it trains into the model, and set that up first."
        )


@contextlib.contextmanager
def keeping_attributes(model: nn.Module) -> Iterator[None]:
    """Such as `_no_weight_decay`. Sharding a parameter drops them, and so does moving a shard."""
    kept = {name: dict(vars(param)) for name, param in model.named_parameters()}
    yield
    for name, param in model.named_parameters():
        vars(param).update(kept.get(name, {}))


def _succeed(original: nn.Parameter, shard: nn.Parameter) -> None:
    """The shard gets the hooks of the original, whose values must not be used any more."""
    if shard.requires_grad:
        for hook in (original._backward_hooks or {}).values():
            shard.register_hook(hook)
        for hook in (original._post_accumulate_grad_hooks or {}).values():
            shard.register_post_accumulate_grad_hook(hook)
    if type(original) is nn.Parameter:
        stand_in.hollow(original, shard, _refuse_original)


def _refuse_original() -> None:
    raise RuntimeError(
        "This parameter was replaced when the model was sharded, so it is no longer trained. Take "
        "parameters from the module where they are used, and do not keep them from __init__."
    )


def _check_unchanged(model: nn.Module, earlier: dict[str, Any], layout: dict[str, Any]) -> None:
    way_out = "Load a checkpoint into a new model instead."
    for name, value in earlier.items():
        if layout[name] != value:
            raise ValueError(f"This model is already sharded with {name}={value!r}. {way_out}")
    for name, param in model.named_parameters():
        if param.ndim and not isinstance(param, DTensor):
            raise ValueError(f"Parameter {name!r} was added after the model was sharded. {way_out}")


def _choose_blocks(model: nn.Module, options: Options) -> Named:
    """Blocks that share no parameter with the rest. The root takes the others, ties and all."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))

    if options.blocks:
        candidates = {name: module for name, module in model.named_modules() if name}
        blocks = match_modules("blocks", options.blocks, candidates)
    else:
        blocks = find_blocks(model)
    overall = uses(model)
    tied = [
        n for n, block in blocks.items() if any(overall[p] != c for p, c in uses(block).items())
    ]
    if tied and options.blocks:
        raise ValueError(
            f"blocks matches {tied[0]}, which shares a parameter with a module outside it, so it "
            "cannot be gathered by itself. Leave it out."
        )
    return {n: b for n, b in blocks.items() if n not in tied and not isinstance(b, FSDPModule)}


def move_all_but_shards(module: nn.Module, device: torch.device) -> None:
    module._apply(lambda tensor: tensor if isinstance(tensor, DTensor) else tensor.to(device))


def _copy_from_rank_zero(unit: nn.Module, device: torch.device) -> None:
    """FSDP2 assumes that all ranks start alike."""
    move_all_but_shards(unit, device)
    for tensor in (*unit.parameters(), *unit.buffers()):
        if not isinstance(tensor, DTensor):
            tensor.data = tensor.data.contiguous()
            # As bytes, since the backends take few dtypes.
            dist.broadcast(tensor.data.view(-1).view(torch.uint8), src=0)
