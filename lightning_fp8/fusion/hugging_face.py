"""What is mixed into the classes of a Hugging Face block and of its parts.

The block's and the attention's own code still runs, since it changes from release to release. The
block gets a `Stream` in place of its input, which puts off each norm until the layers after it run.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fp8.fusion import parts
from lightning_fp8.fusion.modules import Fusible, run_layers
from lightning_fp8.nn.linear import Projected

OTHER_CODE = "other code: its class differs from what the table was written for"
_OTHER_PARTS = "other parts: it has a norm, an attention or an MLP of another class"


class Stream:
    """A block's residual stream, `x + addend`. The next norm's kernel does that addition."""

    def __init__(self, x: Tensor, addend: Tensor | None = None) -> None:
        self.x, self.addend = x, addend

    def __add__(self, branch: "Branch") -> "Stream":
        return Stream(self.total(), branch.value)

    def total(self) -> Tensor:
        return self.x if self.addend is None else self.x + self.addend


class Branch:
    """What is to be added to the stream. The compiler cannot add a bare tensor to an object."""

    def __init__(self, value: Tensor) -> None:
        self.value = value

    def __add__(self, stream: Stream) -> Stream:
        return stream + self


class Normed:
    """`norm(stream)`, which is yet to be computed."""

    def __init__(self, stream: Stream, norm: nn.Module) -> None:
        self.stream, self.norm = stream, norm

    def through(self, layers: list[Any], activation: Any = None) -> list[Tensor]:
        stream = self.stream
        *outputs, total = run_layers(
            stream.x, layers, self.norm, activation, addend=stream.addend, carries=True
        )
        stream.x, stream.addend = total, None
        return outputs


class Mixin(nn.Module):
    """`names` are those of the children, in the order that each subclass gives."""

    original_class: type[nn.Module]
    names: tuple[str, ...]
    shared_names: tuple[str, ...] = ()  # of the layers that take its input
    # The code that fusion stands in for: each piece's namespace, its name and what it was.
    stock_code: list[tuple[Mapping[str, Any], str, Any]]

    def shared_layers(self) -> list[Any]:
        return [getattr(self, name, None) for name in self.shared_names]


@torch.compiler.assume_constant_result
def _is_patched(cls: type[Mixin]) -> bool:
    return any(place[name] is not found for place, name, found in cls.stock_code)


class FusedNorm(Mixin):
    kind_of_norm: str

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else None
        if isinstance(x, Stream):
            return Normed(x, self)
        return (
            Branch(super().forward(x.value))
            if isinstance(x, Branch)
            else super().forward(*args, **kwargs)
        )


class FusedMLP(Mixin, Fusible):
    """Names: the one or two first layers, the last layer and the activation."""

    dropout_name: str | None

    def obstacle(self) -> str | None:
        *layers, activation = [getattr(self, name, None) for name in self.names]
        return OTHER_CODE if _is_patched(type(self)) else parts.obstacle(layers, None, activation)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else None
        if not (isinstance(x, Normed) or self.can_fuse(x)):
            return super().forward(*args, **kwargs)
        *layers, activation = [getattr(self, name) for name in self.names]
        if isinstance(x, Normed):
            (out,) = x.through(layers, activation)
        else:
            (out,) = run_layers(args[0], layers, None, activation)
        if self.dropout_name is not None:
            out = getattr(self, self.dropout_name)(out)
        return Branch(out) if isinstance(x, Normed) else out


class FusedAttention(Mixin, Fusible):
    # The class's own `forward`, for each value of `emulate`, with our rotary embedding.
    rotating_forwards: list[Callable[..., Any]]

    def obstacle(self) -> str | None:
        return OTHER_CODE if _is_patched(type(self)) else parts.obstacle(self.shared_layers())

    def forward(self, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        layers = self.shared_layers()
        if isinstance(hidden_states, Normed):
            outputs = hidden_states.through(layers)
            projected = Projected(hidden_states.stream.x, layers, outputs)
        elif len(layers) > 1 and self.can_fuse(hidden_states):
            projected = Projected(hidden_states, layers, run_layers(hidden_states, layers))
        else:
            return super().forward(hidden_states, *args, **kwargs)
        forward = self.rotating_forwards[1 if layers[0].fp8_plan.emulate else 0]
        out, *others = forward(self, projected, *args, **kwargs)
        return Branch(out) if isinstance(hidden_states, Normed) else out, *others


class FusedBlock(Mixin, Fusible):
    """Names: the first norm, the attention, the second norm, the MLP, and any norms after those."""

    def norms(self) -> list[Any]:
        return [getattr(self, name, None) for name in (*self.names[:4:2], *self.names[4:])]

    def obstacle(self) -> str | None:
        if "crossattention" in self._modules:
            return "cross-attention"
        for norm in self.norms():
            if not isinstance(norm, FusedNorm):
                return _OTHER_PARTS
            if reason := OTHER_CODE if _is_patched(type(norm)) else parts.obstacle([], norm):
                return reason
        for name in self.names[1:4:2]:
            part = getattr(self, name, None)
            if not (isinstance(part, (FusedAttention, FusedMLP)) and part.fp8_fuses):
                return _OTHER_PARTS
            if reason := parts.HOOKED if parts.is_watched(part) else part.obstacle():
                return reason
        return OTHER_CODE if _is_patched(type(self)) else None

    def forward(self, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.can_fuse(hidden_states):
            return super().forward(hidden_states, *args, **kwargs)
        output = super().forward(Stream(hidden_states), *args, **kwargs)
        return (output[0].total(), *output[1:]) if isinstance(output, tuple) else output.total()
