"""The amax history of delayed scaling, kept for all layers of a model together."""

import functools
import warnings
import weakref
from collections.abc import Container
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_fp8.kernels import ops, twins
from lightning_fp8.kernels.layout import SLOT_AMAX, SLOT_CURSOR, SLOT_SEEN, SLOT_SIZE
from lightning_fp8.nn.products import Slots
from lightning_fp8.nn.recipe import OPERANDS, Recipe

if TYPE_CHECKING:
    from lightning_fp8.nn.linear import Fp8Layer

STATE_VERSION = 1


def check_version(version: int, newest: int = STATE_VERSION) -> None:
    if version > newest:
        raise ValueError(
            f"This fp8 state has format version {version}, and this release reads up to "
            f"{newest}. Upgrade lightning_fp8."
        )


class AmaxHistory:
    """Moves by itself after each step of an optimizer that trains its layers.

    The casts record amaxes between steps, but scales change only in a step. So accumulation,
    recomputation and reuse of a layer all see the same scales.
    """

    def __init__(self, layers: "dict[str, Fp8Layer]", recipe: Recipe, emulate: bool) -> None:
        self.names, self.recipe, self.emulate = list(layers), recipe, emulate
        # One row for each layer and operand.
        self._slots = torch.zeros(len(layers), len(OPERANDS), SLOT_SIZE, **_STATE_OPTIONS)
        self._past = torch.zeros(
            len(layers), len(OPERANDS), recipe.history_length, **_STATE_OPTIONS
        )
        self._start()
        for index, layer in enumerate(layers.values()):
            self.attach(layer, index)
        self.move_to(next(iter(layers.values())).weight.device)

    def _start(self) -> None:
        # Set by front ends whose ranks step together, so that one rank's history serves them all.
        self.process_group: dist.ProcessGroup | None = None
        # Set by front ends that know which optimizers belong to the run.
        self.optimizers: Container[Optimizer] | None = None
        # Weak, or the layers and their weights would outlive the model until a garbage collection.
        self._layers: weakref.WeakValueDictionary[int, Fp8Layer] = weakref.WeakValueDictionary()
        _live_histories()[id(self)] = self

    def attach(self, layer: "Fp8Layer", index: int) -> None:
        self._layers[index] = layer
        layer.fp8_history, layer.fp8_index = self, index
        layer.fp8_slots = Slots(*(slot.detach() for slot in self._slots[index]))

    def move_to(self, device: torch.device) -> None:
        if self._slots.device == device or device.type == "meta":
            return
        with torch.inference_mode(False):
            self._slots, self._past = self._slots.to(device), self._past.to(device)
            for index, layer in list(self._layers.items()):
                if getattr(layer, "fp8_history", None) is self:
                    self.attach(layer, index)

    def weight_amaxes(self, layers: "list[Fp8Layer]", true: Tensor, record: bool) -> Tensor:
        """Does for weights that are cast elsewhere what each layer's own cast would do."""
        self.move_to(true.device)
        rows = [self._slots.data[layer.fp8_index, OPERANDS.index("weight")] for layer in layers]
        slots = torch.stack(rows)
        if record:
            slots[:, SLOT_SEEN] = slots[:, SLOT_SEEN].maximum(true)
            torch._foreach_copy_(rows, slots.unbind())
        return twins.delayed_amax(true, slots[:, SLOT_AMAX])

    def advance(self) -> None:
        if self.process_group is not None:
            # As integers, so that a NaN on one rank wins on all.
            bits = self._slots.data.view(torch.int32)
            dist.all_reduce(bits, dist.ReduceOp.MAX, group=self.process_group)
        slots, past = self._slots.flatten(0, 1), self._past.flatten(0, 1)
        ops.advance_history(slots, past, self.recipe.margin, self.emulate)

    def after_step_of(self, optimizer: Optimizer) -> None:
        layers = list(self._layers.values())
        trainable = {id(p) for layer in layers for p in layer.parameters(False) if p.requires_grad}
        stepped = (id(param) for group in optimizer.param_groups for param in group["params"])
        if trainable and trainable.isdisjoint(stepped):
            return
        # Frozen layers, as under LoRA, have no optimizer of their own and follow any of the run's.
        if not trainable and self.optimizers is not None and optimizer not in self.optimizers:
            return
        if trainable and not any(layer.training for layer in layers):
            warnings.warn(
                "Delayed scaling is off, because the model is being trained in evaluation mode: "
                "scales are measured on each call, which is slower. Call model.train().",
                stacklevel=1,
            )
        self.advance()

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "layers": list(self.names),
            "slots": self._slots.to("cpu", copy=True),
            "history": self._past.to("cpu", copy=True),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores layers by name; the others start afresh."""
        check_version(state["version"])
        slots, past = state["slots"].cpu(), state["history"].cpu()
        if past.shape[-1] != self.recipe.history_length:
            slots, past = _resize(slots, past, self.recipe.history_length)
        saved = {name: index for index, name in enumerate(state["layers"])}
        ours = [index for index, name in enumerate(self.names) if name in saved]
        theirs = [saved[self.names[index]] for index in ours]
        for target, source in ((self._slots.data, slots), (self._past.data, past)):
            target.zero_()
            target[ours] = source[theirs].to(target.device)

    def __getstate__(self) -> dict[str, Any]:
        live = ("_layers", "process_group", "optimizers")
        return {name: value for name, value in vars(self).items() if name not in live}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()


_STATE_OPTIONS: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}


def _resize(slots: Tensor, past: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The newest entries of each ring, in a ring of another length with its cursor at 0."""
    kept = min(length, past.shape[-1])
    newest = (slots[..., SLOT_CURSOR, None].long() + torch.arange(-kept, 0)) % past.shape[-1]
    slots = slots.clone()
    slots[..., SLOT_CURSOR] = 0
    return slots, torch.nn.functional.pad(past.gather(-1, newest), (length - kept, 0))


@functools.cache
def _live_histories() -> weakref.WeakValueDictionary[int, AmaxHistory]:
    """In creation order, which is the same on every rank. The first call hooks optimizers."""
    histories: weakref.WeakValueDictionary[int, AmaxHistory] = weakref.WeakValueDictionary()

    @torch.compiler.disable
    def after_step(optimizer: Optimizer, *_: Any) -> None:
        for history in list(histories.values()):
            history.after_step_of(optimizer)

    register_optimizer_step_post_hook(after_step)
    return histories
