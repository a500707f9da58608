"""Lets a step run backward and its optimizers by itself."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_fp8.comm.units import Param

if TYPE_CHECKING:
    from lightning_fp8.comm.sharded_model import ShardedModel


class _OpeningTable(dict[str, Any]):
    """Listing a module's parameters gives shards, and looking one up by name opens the model."""

    def __init__(self, table: dict[str, Any], open_model: Callable[[], None]) -> None:
        super().__init__(table)
        self._open_model, self.plain = open_model, table

    def __getitem__(self, name: str) -> Any:
        if getattr(self.plain[name], "ndim", 0):
            self._open_model()
        return self.plain[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.plain[name] = value
        super().__setitem__(name, value)


class ManualSteps:
    """The model opens when the step first uses it, and closes for each backward and update.

    While it is open, modules show gathered copies and optimizers hold the shards. So a copy
    borrows its shard's gradient, for `module.zero_grad()`, and the two share `requires_grad`.
    """

    def __init__(self, sharded: "ShardedModel") -> None:
        self._sharded = sharded
        self.is_running = False
        self._owners: set[nn.Module] = {m for param in sharded.root.params for m in param.owners}
        # While the model is open: each copy's gradient and `requires_grad`, as last seen.
        self._lent: dict[Param, Tensor | None] = {}
        self._flags: dict[Param, bool] = {}
        sharded.root.before_reduction(self._take_gradients_back)  # for `torch.autograd.grad`

    @contextlib.contextmanager
    def step(self, optimizers: Iterable[Optimizer]) -> Iterator[None]:
        with self._sharded.stepping(), contextlib.ExitStack() as stack:
            for optimizer in optimizers:
                stack.enter_context(optimizer.register_step_pre_hook(self._before_update))
                stack.enter_context(optimizer.register_step_post_hook(lambda *_: self.wait()))
            stack.callback(self._end)
            self.is_running = True
            self.wait()
            yield
            self.close(None)
        self._sharded.finish_without_backward()

    def _end(self) -> None:
        self._stop_waiting()
        self.is_running, self._lent, self._flags = False, {}, {}

    def wait(self) -> None:
        """Shards the closed model, until the step next uses it."""
        self._stop_waiting()
        self._sharded.reshard()
        for module in self._owners:
            module._parameters = _OpeningTable(module._parameters, self.open)

    def _stop_waiting(self) -> None:
        for module in self._owners:
            module._parameters = getattr(module._parameters, "plain", module._parameters)

    def open(self) -> None:
        self._stop_waiting()
        if not self._sharded.is_open:
            self._sharded.open()
            for param in self._sharded.root.params:
                self._lent[param] = param.whole.grad = param.shard.grad
                self._flags[param] = param.whole.requires_grad

    def close(self, output: Any) -> None:
        self.share_flags()
        self._take_gradients_back()
        self._lent, self._flags = {}, {}
        if self._sharded.is_open:
            self._sharded.close(output)

    def share_flags(self) -> None:
        """Whichever of a copy and its shard was frozen or unfrozen, the other follows."""
        for param, before in self._flags.items():
            now = param.shard.requires_grad if param.whole.requires_grad == before else not before
            self._flags[param] = param.whole.requires_grad = param.shard.requires_grad = now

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

    def _before_update(self, _: Optimizer, args: tuple, kwargs: dict[str, Any]) -> Any:
        self.close(None)
        self.wait()
        closure: Callable[[], Any] | None = kwargs.get("closure", args[1] if args[1:] else None)
        if closure is None:
            return None

        def closure_and_close() -> Any:
            loss = closure()
            self.close(None)
            self.wait()
            return loss

        return args[:1], kwargs | {"closure": closure_and_close}
