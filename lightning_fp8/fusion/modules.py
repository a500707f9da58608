"""Fused modules for hand-written models. They run as plain PyTorch until the model is converted."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fp8.fusion import parts
from lightning_fp8.fusion.function import run_fused


class Fusible(nn.Module):
    """A module that `convert` can switch to a fused forward."""

    fp8_fuses = fp8_is_reported_fused = False

    def shared_layers(self) -> list[Any]:
        """Those that take one input, and so share its cast."""
        return []

    def obstacle(self) -> str | None:
        raise NotImplementedError

    def can_fuse(self, x: Any) -> bool:
        if not (self.fp8_fuses and isinstance(x, Tensor) and x.numel() > 0):
            return False
        reason = self.obstacle()
        if reason is not None and self.fp8_is_reported_fused and not torch.compiler.is_compiling():
            self.fp8_is_reported_fused = False
            warnings.warn(
                f"A {type(self).__name__} has changed since it was converted, and runs partly or "
                f"not fused while that lasts ({reason}).",
                stacklevel=1,
            )
        return reason is None


def run_layers(
    x: Tensor, layers: list[Any], norm: Any = None, activation: Any = None, **options: Any
) -> list[Tensor]:
    """`run_fused`, from modules that `parts.obstacle` has passed."""
    return run_fused(
        x,
        [layer.fp8_operands() for layer in layers],
        layers[0].fp8_plan,
        norm=None if norm is None else parts.norm_operands(norm),
        activation=None if activation is None else parts.activation_kind(activation),
        **options,
    )


class FusedLinears(Fusible):
    """`[layer(norm(x)) for layer in layers]`, such as attention's query, key and value.

    `norm` is an `nn.RMSNorm`, an `nn.LayerNorm` or None. There are one to three layers, whose
    keywords become their names.
    """

    def __init__(self, norm: nn.Module | None = None, **layers: nn.Module) -> None:
        super().__init__()
        if not 1 <= len(layers) <= 3:
            raise ValueError(f"FusedLinears takes one to three layers by name, not {len(layers)}.")
        self.norm, self._names = norm, tuple(layers)
        for name, layer in layers.items():
            self.add_module(name, layer)

    def shared_layers(self) -> list[Any]:
        return [getattr(self, name) for name in self._names]

    def obstacle(self) -> str | None:
        return parts.obstacle(self.shared_layers(), self.norm)

    def forward(self, x: Tensor) -> list[Tensor]:
        if self.can_fuse(x):
            return run_layers(x, self.shared_layers(), self.norm)
        x = x if self.norm is None else self.norm(x)
        return [layer(x) for layer in self.shared_layers()]


class FusedMLP(Fusible):
    """`down(activation(gate(h)) * up(h))` for `h = norm(x)`, plus `x` if `residual`.

    Without `gate` it is `down(activation(up(h)))`. `activation` is an `nn.SiLU` or an `nn.GELU`.
    """

    def __init__(
        self,
        *,
        up: nn.Module,
        activation: nn.Module,
        down: nn.Module,
        gate: nn.Module | None = None,
        norm: nn.Module | None = None,
        residual: bool = False,
    ) -> None:
        super().__init__()
        self.norm, self.gate, self.up, self.activation, self.down = norm, gate, up, activation, down
        self.residual = residual

    def shared_layers(self) -> list[Any]:
        return [self.up] if self.gate is None else [self.gate, self.up]

    def obstacle(self) -> str | None:
        return parts.obstacle([*self.shared_layers(), self.down], self.norm, self.activation)

    def forward(self, x: Tensor) -> Tensor:
        if self.can_fuse(x):
            layers, carries = (
                [*self.shared_layers(), self.down],
                self.residual and self.norm is not None,
            )
            out, *carried = run_layers(x, layers, self.norm, self.activation, carries=carries)
            x = carried[0] if carries else x
        else:
            h = x if self.norm is None else self.norm(x)
            if self.gate is None:
                out = self.down(self.activation(self.up(h)))
            else:
                out = self.down(self.activation(self.gate(h)) * self.up(h))
        return x + out if self.residual else out
