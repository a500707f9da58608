"""What a block reads besides its arguments, as it was when the block first ran."""

import contextlib
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

_SMALL_BUFFER_BYTES = 1 << 16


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


class Surroundings:
    """Random state, autocast, training flags, parameters and buffers."""

    def __init__(self, block: nn.Module, inputs: list[Tensor]) -> None:
        self._modules = [(module, module.training) for module in block.modules()]
        self._copied: list[tuple[nn.Module, str, Tensor | None]] = []
        # Kept by reference, with their versions.
        self._shared: list[tuple[nn.Module, dict, str, Tensor, int]] = []
        for module, _ in self._modules:
            for name, buffer in module._buffers.items():
                if buffer is not None and _is_large_constant(module, name, buffer):
                    self._shared.append((module, module._buffers, name, buffer, _version(buffer)))
                else:
                    self._copied.append((module, name, _copy(buffer)))
        self._devices = accelerators([*inputs, *islice(block.parameters(), 1)])
        self._random = RandomState(self._devices)
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(device.type for device in self._devices)}
        ]
        self._caches_casts = torch.is_autocast_cache_enabled()

    def copies(self) -> list[Tensor]:
        return [buffer for _, _, buffer in self._copied if buffer is not None]

    def note_parameters(self) -> None:
        """After forward, which may itself change them. Sharded ones come and go by themselves."""
        self._shared += [
            (module, module._parameters, name, param, _version(param))
            for module, _ in self._modules
            for name, param in module._parameters.items()
            if param is not None and type(param) in (nn.Parameter, Tensor)
        ]

    def changed_tensor(self) -> str | None:
        changed = (
            f"{type(module).__name__}.{name}"
            for module, _, name, tensor, version in self._shared
            if _version(tensor) != version
        )
        return next(changed, None)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """What the block does to its buffers in here is forgotten."""
        swaps: list[tuple[Any, str, Any]] = [
            *((vars(m), "training", was) for m, was in self._modules if m.training != was),
            *(
                (table, name, tensor)
                for module, table, name, tensor, _ in self._shared
                if table is module._buffers or table[name] is not tensor
            ),
            *((module._buffers, name, _copy(buffer)) for module, name, buffer in self._copied),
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


def _is_large_constant(module: nn.Module, name: str, buffer: Tensor) -> bool:
    """Such as a mask, a table or a quantized weight. Learnt state is persistent, and in floats."""
    is_state = buffer.is_floating_point() and name not in module._non_persistent_buffers_set
    return not is_state and buffer.numel() * buffer.element_size() > _SMALL_BUFFER_BYTES


def _copy(buffer: Any) -> Any:
    return None if buffer is None else buffer.detach().clone()


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
