"""Keeps the results of the operators that are dear to compute, and hands them back in a replay."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_fp8.kernels import ops  # noqa: F401 (it defines the operators)
from lightning_fp8.kernels.routing import as_operators
from lightning_fp8.recompute.arguments import tensors_in
from lightning_fp8.recompute.stash import Stash
from lightning_fp8.recompute.surroundings import RandomState, accelerators

_aten, _fp8 = torch.ops.aten, torch.ops.lightning_fp8
_PRODUCTS = _aten.mm, _aten.bmm, _aten._grouped_mm, _aten._scaled_mm, _aten._scaled_mm_v2
_ATTENTION = (
    "flash_attention",
    "flash_attention_for_cpu",
    "efficient_attention",
    "cudnn_attention",
)
# For each, the multiply-adds behind one element of its first result, from its arguments.
DEAR_OPERATORS: dict[Any, Callable[..., int]] = {
    **{product.default: lambda a, *_: a.shape[-1] for product in (*_PRODUCTS, _fp8.matmul)},
    **dict.fromkeys((_aten.addmm.default, _aten.baddbmm.default), lambda _, a, *__: a.shape[-1]),
    **{
        getattr(_aten, f"_scaled_dot_product_{name}").default: lambda _, k, *__: 2 * k.shape[-2]
        for name in _ATTENTION
    },
    _aten.convolution.default: lambda _, weight, *__: weight.shape[1:].numel(),
    _fp8.amax.default: lambda *_: 0,  # a whole pass, for a few bytes
}


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    return tensor.untyped_storage() if tensor.layout is torch.strided else None


@functools.cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    if isinstance(operator, HigherOrderOperator):
        return []
    arguments = enumerate(operator._schema.arguments)
    return [(index, a.name) for index, a in arguments if a.alias_info and a.alias_info.is_write]


@dataclass
class _Result:
    operator: Any
    values: list[Any]
    is_tuple: bool
    # Skipping attention with dropout must still move the generator on.
    random_after: RandomState | None
    copy: Tensor | None


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled parts of a block would run eagerly

    def __init__(self, dispatch: Callable[..., Any]) -> None:
        super().__init__()
        self._dispatch = dispatch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._dispatch(func, args, kwargs or {})


@contextlib.contextmanager
def _dispatching(dispatch: Callable[..., Any]) -> Iterator[None]:
    with as_operators(), _Mode(dispatch):
        yield


class DearResults:
    """Those of one call. A result that is changed in place is dropped, and so computed again.

    Hand-written kernels can write to a result unseen. So each result is compared with a copy, until
    one call shows whether that happens. `is_safe` holds those findings for the block, by position.
    """

    def __init__(self, is_safe: dict[int, bool]) -> None:
        self._is_safe = is_safe
        self._results: dict[int, _Result] = {}
        self._positions: dict[UntypedStorage | None, int] = {}
        self._count = self._needed = 0
        self._stash: Stash | None = None

    def recording(self) -> contextlib.AbstractContextManager[None]:
        return _dispatching(self._record)

    def _record(self, operator: Any, args: Any, kwargs: Any) -> Any:
        for index, name in _written_arguments(operator):
            self._drop(args[index] if index < len(args) else kwargs.get(name))
        output = operator(*args, **kwargs)
        if operator in DEAR_OPERATORS:
            if self._is_safe.get(self._count, True):
                self._keep(operator, output)
            self._count += 1
        return output

    def _keep(self, operator: Any, output: Any) -> None:
        is_tuple = isinstance(output, tuple)
        values = [_alias(value) for value in (output if is_tuple else [output])]
        seeded = torch.Tag.nondeterministic_seeded in operator.tags
        random = RandomState(accelerators(values[:1])) if seeded else None
        copy = None if self._count in self._is_safe or values[0].is_meta else values[0].clone()
        self._results[self._count] = _Result(operator, values, is_tuple, random, copy)
        self._positions |= {storage_of(tensor): self._count for tensor in tensors_in(values)}

    def _drop(self, value: Any) -> None:
        for tensor in tensors_in(value):
            self._results.pop(self._positions.get(storage_of(tensor), -1), None)

    def note_saved(self, tensor: Tensor) -> None:
        """A replay ends at the last tensor that autograd saved, and needs no later result."""
        self._needed = self._count

    def _useful(self, output: Any) -> list[Tensor]:
        """Lets go of what a replay cannot use, and returns the rest."""
        self._drop(output)  # the caller may change these
        self._positions = {}
        self._results = {
            position: result
            for position, result in self._results.items()
            if position < self._needed and self._is_intact(position, result)
        }
        return tensors_in([result.values for result in self._results.values()])

    def _is_intact(self, position: int, result: _Result) -> bool:
        copy, result.copy = result.copy, None
        if copy is None:
            return True
        is_intact = torch.equal(copy, result.values[0])
        if copy.isfinite().all() and copy.any():  # NaN looks changed, and zeros often stay zeros
            self._is_safe[position] = is_intact
        return is_intact

    def finish(self, block: nn.Module, inputs: list[Tensor], output: Any) -> None:
        self._stash = Stash(self._useful(output))
        for result in self._results.values():
            result.values = [Tensor if torch.is_tensor(value) else value for value in result.values]

    def replaying(self) -> contextlib.AbstractContextManager[None]:
        stashed = iter(self._stash.tensors() if self._stash else ())
        values = {
            position: [next(stashed) if value is Tensor else value for value in result.values]
            for position, result in self._results.items()
        }
        position = -1

        def replay(operator: Any, args: Any, kwargs: Any) -> Any:
            nonlocal position
            if operator in DEAR_OPERATORS:
                position += 1
                result = self._results.get(position)
                if result is not None and result.operator is operator:
                    if result.random_after is not None:
                        result.random_after.restore()
                    aliases = tuple(map(_alias, values.pop(position)))
                    return aliases if result.is_tuple else aliases[0]
            return operator(*args, **kwargs)

        return _dispatching(replay)


def _alias(value: Any) -> Any:
    """Autograd gives an operator's result a history, which the kept tensor must not get."""
    return value.detach() if torch.is_tensor(value) else value
