"""Turns activation checkpointing on for a model, in place."""

from torch import nn

from lightning_fp8.nn.patterns import Patterns, within
from lightning_fp8.recompute import other_libraries
from lightning_fp8.recompute.budget import Planner
from lightning_fp8.recompute.forward import Chunk, RecomputedForward
from lightning_fp8.recompute.options import Budget, Options
from lightning_fp8.recompute.report import RecomputeReport
from lightning_fp8.recompute.targets import choose_chunks


def checkpoint_activations(
    model: nn.Module,
    granularity: str = "full",
    method: str | None = None,
    num_layers: int | None = None,
    *,
    modules: Patterns = None,
    blocks: Patterns = None,
    memory_budget: Budget | str | None = None,
) -> RecomputeReport:
    """Recomputes the model's repeated blocks in backward, instead of keeping their activations.

    Args:
        granularity: "full", or "selective" to keep the results of attention and matrix products.
        method: "uniform", the default, recomputes all blocks in chunks of `num_layers`. "block"
            recomputes the first `num_layers` blocks of each stack, one by one.
        num_layers: 1 by default.
        modules: With "selective", the submodules to recompute instead, as classes or name globs.
        blocks: The blocks, as classes or name globs, if they are not found by themselves.
        memory_budget: Chooses the least recomputation whose saved activations fit: bytes, a size
            such as "20GB", or a share of the plain run such as 0.5.
    """
    options = Options.parse(granularity, method, num_layers, modules, blocks, memory_budget)
    return apply_options(model, options)[0]


def apply_options(model: nn.Module, options: Options) -> tuple[RecomputeReport, Planner | None]:
    """Replaces any earlier settings."""
    chunks = choose_chunks(model, options)
    _remove(model)
    mode = "selective" if options.granularity == "selective" and not options.modules else "full"
    report = RecomputeReport({name: mode for c in chunks for name in c}, max(map(len, chunks)))
    planner = None if options.memory_budget is None else Planner(options.memory_budget, report)
    for members in chunks:
        chunk = Chunk(len(members))
        for position, (name, block) in enumerate(members.items()):
            own = vars(block).get("forward")
            block.forward = RecomputedForward(block, name, mode, chunk, position, planner, own)
    for name, module in model.named_modules():
        is_around = any(within(target, name) for target in report.modes)
        if is_around or any(within(name, target) for target in report.modes):
            other_libraries.stop_own_checkpointing(module)
        if is_around and name not in report.modes:
            if other_libraries.makes_cache(module):
                hook = other_libraries.skip_unasked_cache
                module.register_forward_pre_hook(hook, with_kwargs=True)
            if planner is not None:
                module.register_forward_hook(planner.after_forward)
    return report, planner


def forget_plans(model: nn.Module) -> None:
    """For when its blocks have changed what they save, so that a budget is measured again."""
    for module in model.modules():
        forward = vars(module).get("forward")
        if isinstance(forward, RecomputedForward) and forward.planner is not None:
            forward.planner.forget()


def _remove(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(forward := vars(module).get("forward"), RecomputedForward):
            del module.forward
            if forward.own is not None:
                module.forward = forward.own
        # By scanning, since a copy of the model has the hooks but not their handles.
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                if getattr(hook, "__module__", "").startswith(f"{__package__}."):
                    del hooks[key]
                    module._forward_pre_hooks_with_kwargs.pop(key, None)
