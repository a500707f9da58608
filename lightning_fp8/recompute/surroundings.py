"""What a block reads besides its arguments, as it was when the block first ran."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

# Larger buffers are copied only if they have been seen to change. Most are masks or frozen weights.
_SMALL_BUFFER_BYTES = 1 << 16


@dataclass
class Habits:
    """What earlier calls have shown about a block."""

    constant_buffers: dict[Any, bool] = field(default_factory=dict)
    overwritten_results: set[int] | None = None


class RandomState:
    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._cpu = torch.get_rng_state()
        self._devices = {d: torch.get_device_module(d).get_rng_state(d) for d in devices}

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)


def accelerators(tensors: Iterable[Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)}


def differs(a: Tensor, b: Tensor) -> bool:
    return not (a.is_meta or a.is_sparse or torch.equal(a, b))


class Surroundings:
    """Random state, autocast, training flags, parameters and buffers."""

    def __init__(self, block: nn.Module, inputs: list[Tensor], habits: Habits) -> None:
        self._constant = habits.constant_buffers
        self._modules = [(module, module.training) for module in block.modules()]
        self._buffers: list[tuple[nn.Module, str, Tensor | None]] = []
        self._watched: list[tuple[Any, nn.Module, str, Tensor, int | None]] = []
        self._params: list[tuple[nn.Module, str, Tensor, int]] = []
        for index, (module, _) in enumerate(self._modules):
            for name, buffer in module._buffers.items():
                self._note_buffer((index, name), module, name, buffer)
        self._devices = accelerators([*inputs, *islice(block.parameters(), 1)])
        self._random = RandomState(self._devices)
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(device.type for device in self._devices)}
        ]
        self._caches_casts = torch.is_autocast_cache_enabled()

    def _note_buffer(self, key: Any, module: nn.Module, name: str, buffer: Tensor | None) -> None:
        if buffer is not None and buffer.numel() * buffer.element_size() > _SMALL_BUFFER_BYTES:
            if self._constant.get(key):
                self._watched.append((key, module, name, buffer, _version(buffer)))
                return
            if key not in self._constant:
                self._watched.append((key, module, name, _copy(buffer), None))
                return
        self._buffers.append((module, name, _copy(buffer)))

    def after_forward(self) -> None:
        for key, module, name, before, version in self._watched:
            now: Any = module._buffers[name]
            if version is None:  # by value, since a write through `.data` leaves no other trace
                self._constant[key] = now is not None and not differs(now, before)
            else:
                self._constant[key] = now is before and _version(now) == version
            if not self._constant[key]:
                self._buffers.append((module, name, _copy(before)))
        self._watched = []
        # Sharded parameters come and go by themselves.
        self._params = [
            (module, name, param, _version(param))
            for module, _ in self._modules
            for name, param in module._parameters.items()
            if param is not None and type(param) in (nn.Parameter, Tensor)
        ]

    def changed_parameter(self) -> str | None:
        changed = (
            f"{type(module).__name__}.{name}"
            for module, name, param, version in self._params
            if _version(param) != version
        )
        return next(changed, None)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """What the block does to its buffers in here is forgotten."""
        swaps: list[tuple[Any, str, Any]] = [
            *((vars(m), "training", was) for m, was in self._modules if m.training != was),
            *((m._parameters, n, p) for m, n, p, _ in self._params if m._parameters[n] is not p),
            *((m._buffers, name, _copy(buffer)) for m, name, buffer in self._buffers),
        ]
        with contextlib.ExitStack() as undo:
            for table, name, value in swaps:
                undo.callback(table.__setitem__, name, table[name])
                table[name] = value
            undo.callback(RandomState(self._devices).restore)
            self._random.restore()
            for kind, dtype, enabled in self._autocast:
                undo.enter_context(torch.autocast(kind, dtype, enabled, self._caches_casts))
            yield


def _copy(buffer: Any) -> Any:
    return None if buffer is None else buffer.detach().clone()


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
