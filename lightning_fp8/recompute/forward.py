"""The `forward` that a recomputed block gets, as an attribute of that one instance."""

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from lightning_fp8.nn.history import check_version
from lightning_fp8.recompute.budget import Planner
from lightning_fp8.recompute.other_libraries import stop_own_checkpointing
from lightning_fp8.recompute.replay import Call, Frame
from lightning_fp8.recompute.selective import DEAR_OPERATORS, DearResults

PICKLE_VERSION = 1


class Chunk:
    """Shared by blocks that are recomputed together."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.open_frame: Callable[[], Frame | None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunk, (self.size,)


class _NotCompiled(Exception):
    pass


class RecomputedForward:
    """A planner changes `mode`. `own` is an instance's forward that this one hides."""

    def __init__(
        self,
        block: nn.Module,
        name: str,
        mode: str,
        chunk: Chunk,
        position: int,
        planner: Planner | None,
        own: Callable[..., Any] | None,
    ) -> None:
        # Weak, or the block and its weights would outlive the model until a garbage collection.
        self._block = weakref.ref(block)
        self.name, self.mode, self.chunk, self.position = name, mode, chunk, position
        self.planner, self.own = planner, own
        self._is_safe: dict[int, bool] = {}
        if planner is not None:
            planner.forwards[name] = self
        # Or any side effect in a block, such as Hugging Face's hooks have, would break the graph.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self.name, self.mode, self.chunk, self.position, self.planner, self.own
        return _restore, (PICKLE_VERSION, self._block(), *settings)

    @property
    def __signature__(self) -> inspect.Signature:
        block: Any = self._block()
        return inspect.signature(self.own or type(block).forward.__get__(block))

    def _plain(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.own is not None:
            return self.own(*args, **kwargs)
        block: Any = self._block()
        return type(block).forward(block, *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._plain(*args, **kwargs)
        if torch.compiler.is_compiling() and (self.planner is None or self.planner.has_plan):
            try:
                return self._compiled(args, kwargs)
            except _NotCompiled:
                pass
        return self._eager(args, kwargs)

    def _compiled(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.mode == "none":
            return self._plain(*args, **kwargs)
        if self.chunk.size > 1:
            _warn_of_compiled_chunks()

        def run() -> Any:
            # After a graph break torch would recompute eagerly, and update buffers twice.
            if not torch.compiler.is_compiling():
                raise _NotCompiled
            return self._plain(*args, **kwargs)

        contexts = _keep_dear if self.mode == "selective" else _keep_nothing
        return checkpoint(run, use_reentrant=False, context_fn=contexts)

    @torch.compiler.disable
    def _eager(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        block: Any = self._block()
        stop_own_checkpointing(block)
        call = Call(self.name, block, self._plain, args, kwargs)
        measurement = self.planner and self.planner.measurement(call, self._is_safe)
        if measurement:
            call.dear = measurement
        elif self.mode == "none":
            return self._plain(*args, **kwargs)
        elif self.mode == "selective":
            call.dear = DearResults(self._is_safe)
        frame = self.chunk.open_frame() if self.position else None
        if frame is None or len(frame.calls) > self.position or not any(frame.links(call)):
            frame = Frame()
        output = frame.run(call, args, kwargs)
        if self.position + 1 < self.chunk.size:
            frame.note_outputs(output)
            self.chunk.open_frame = weakref.ref(frame)
        return output


def _restore(version: int, *arguments: Any) -> RecomputedForward:
    check_version(version, PICKLE_VERSION)
    return RecomputedForward(*arguments)


_keep_dear = functools.partial(create_selective_checkpoint_contexts, list(DEAR_OPERATORS))
# With no policy at all, torch 2.11 keeps whatever an autograd function saves, as fp8 layers do.
_keep_nothing = functools.partial(create_selective_checkpoint_contexts, [])


@torch.compiler.assume_constant_result
def _warn_of_compiled_chunks() -> None:
    warnings.warn(
        "Under torch.compile each block keeps its own input, as with num_layers=1. To keep "
        "chunks, compile the parts inside each block, as in block.mlp.compile().",
        stacklevel=1,
    )
