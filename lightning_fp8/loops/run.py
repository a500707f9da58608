"""The models of one run whose loop is the user's."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_fp8.comm.sharding_options import Options as ShardingOptions
from lightning_fp8.loops.sharded import ShardedLoop
from lightning_fp8.nn.conversion import Conversion
from lightning_fp8.nn.history import check_version
from lightning_fp8.nn.master_weights import FrozenHalves, upcast_to_fp32
from lightning_fp8.nn.options import Options
from lightning_fp8.nn.report import Report

STATE_VERSION = 1


class Run:
    """Every forward goes inside `forward`, and every backward inside `backward`."""

    def __init__(self, options: Options, announce: Callable[[str], None]) -> None:
        self._options, self._announce = options, announce
        # In the order of their setup, which is what a saved state goes by.
        self.conversions = weakref.WeakKeyDictionary[nn.Module, Conversion]()
        self._sharded: list[weakref.ref[ShardedLoop]] = []
        self._frozen: list[FrozenHalves] = []

    @property
    def report(self) -> Report | None:
        """That of the first model."""
        return next((conversion.report for conversion in self.conversions.values()), None)

    @property
    def sharded(self) -> list[ShardedLoop]:
        return [loop for reference in self._sharded if (loop := reference())]

    def shard(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        device: torch.device,
        options: ShardingOptions,
    ) -> None:
        """The model must be converted. It owns what shards it, so deleting it frees all."""
        loop = ShardedLoop(model, optimizers, self.conversions[model], device, options)
        self._sharded.append(weakref.ref(loop))

    def keep_master_weights(self, model: nn.Module) -> None:
        upcast_to_fp32(model, frozen_too=False)
        self._frozen.append(FrozenHalves(model))

    def convert(self, model: nn.Module, device: torch.device) -> None:
        if model not in self.conversions:
            is_shared = dist.is_initialized() and dist.get_world_size() > 1
            conversion = Conversion(model, self._options, device, is_shared, self._announce)
            self.conversions[model] = conversion

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for conversion in self.conversions.values() if self._options.keep_sensitive else ():
                conversion.settle()
                stack.enter_context(conversion.running())
            yield

    def enclose(self, module: nn.Module) -> None:
        """Puts each call of `module` inside `forward`, if there is an audit."""
        if self._options.keep_sensitive:
            enclosure = _Enclosure(self)
            module.register_forward_pre_hook(enclosure.enter)
            module.register_forward_hook(enclosure.leave, always_call=True)

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for loop in self.sharded:
                stack.enter_context(loop.model.gathered())
            yield

    @contextlib.contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for loop in self.sharded:
                stack.enter_context(loop.backward(loss))
            for conversion in self.conversions.values():
                stack.enter_context(conversion.running(is_backward=True))
            yield
        for frozen in self._frozen:
            frozen.check()

    def state_dict(self) -> dict[str, Any]:
        models = [conversion.state_dict() for conversion in self.conversions.values()]
        return {"version": STATE_VERSION, "models": models}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_version(state["version"], STATE_VERSION)
        if not self.conversions:
            raise RuntimeError("There is no model to load fp8's state for. Set the model up first.")
        for conversion, saved in zip(self.conversions.values(), state["models"], strict=False):
            conversion.load_state_dict(saved)


class _Enclosure:
    """Hooks that do nothing in a copy or a pickle of their model, which is not the run's."""

    def __init__(self, run: Run | None) -> None:
        self._run = run
        self._open: list[contextlib.ExitStack] = []

    @torch.compiler.disable
    def enter(self, *_: Any) -> None:
        self._open.append(stack := contextlib.ExitStack())
        if self._run is not None:
            stack.enter_context(self._run.forward())

    @torch.compiler.disable
    def leave(self, *_: Any) -> None:
        if self._open:  # an earlier hook may have raised
            self._open.pop().close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Enclosure, (None,)
