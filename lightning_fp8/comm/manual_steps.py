"""Lets a step run backward and its optimizers by itself, with the root's parameters whole."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_fp8.comm.units import Param

if TYPE_CHECKING:
    from lightning_fp8.comm.sharded_model import ShardedModel


class ManualSteps:
    """The module shows gathered copies while optimizers hold the shards, so this keeps both alike.

    A copy borrows its shard's gradient, for `module.zero_grad()` and for clipping.
    """

    def __init__(self, sharded: "ShardedModel") -> None:
        self._sharded = sharded
        # While the model is open: each copy's gradient and `requires_grad`, as last seen.
        self._lent: dict[Param, Tensor | None] = {}
        self._flags: dict[Param, bool] = {}
        sharded.root.before_reduction(self._take_gradients_back)  # for `torch.autograd.grad`

    @contextlib.contextmanager
    def step(self, optimizers: Iterable[Optimizer]) -> Iterator[None]:
        self._sharded.all_gather.start_step()
        with contextlib.ExitStack() as stack:
            for optimizer in optimizers:
                stack.enter_context(optimizer.register_step_pre_hook(self._before_update))
                stack.enter_context(optimizer.register_step_post_hook(lambda *_: self.open()))
            self.open()
            stack.callback(self._reshard)
            yield
        self._sharded.check_shards()
        self._sharded.finish_without_backward()

    def share_flags(self) -> None:
        """Whichever of a copy and its shard was frozen or unfrozen, the other follows."""
        for param, before in self._flags.items():
            now = param.shard.requires_grad if param.whole.requires_grad == before else not before
            self._flags[param] = param.whole.requires_grad = param.shard.requires_grad = now

    def open(self) -> None:
        if self._sharded.is_open:
            return
        self._sharded.open()
        for param in self._sharded.root.params:
            self._lent[param] = param.whole.grad = param.shard.grad
            self._flags[param] = param.whole.requires_grad = param.shard.requires_grad

    def close(self, output: Any) -> None:
        if not self._sharded.is_open:
            return
        self.share_flags()
        self._take_gradients_back()
        self._lent, self._flags = {}, {}
        self._sharded.close(output, reshard_after_backward=False)

    def _take_gradients_back(self) -> None:
        lent, self._lent = self._lent, dict.fromkeys(self._lent)
        for param, gradient in lent.items():
            found, param.whole.grad = param.whole.grad, None
            if found is None and gradient is not None:
                param.shard.grad = None
            elif found is not gradient:
                raise RuntimeError(
                    "A sharded parameter got a gradient that the other ranks do not know of. Call "
                    "self.manual_backward(loss), and change gradients only in place."
                )

    def _reshard(self) -> None:
        self.close(None)
        self._sharded.reshard()

    def _before_update(self, _: Optimizer, args: tuple, kwargs: dict[str, Any]) -> Any:
        closure: Callable[[], Any] | None = kwargs.get("closure", args[1] if args[1:] else None)
        if closure is None:
            return self._reshard()

        def closure_and_reshard() -> Any:
            self.open()
            loss = closure()
            self._reshard()
            return loss

        return args[:1], kwargs | {"closure": closure_and_reshard}
