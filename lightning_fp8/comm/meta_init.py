"""Gives a model that was built on the meta device its first values, one part at a time."""

import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

# The conventions of torch, Hugging Face and timm, and of nanoGPT and its descendants.
_OWN_INITIALISERS = ("reset_parameters", "_reset_parameters")
_INHERITED_INITIALISER = "_init_weights"


class _Place(NamedTuple):
    name: str
    module: nn.Module
    table: dict[str, Any]
    key: str

    @property
    def tensor(self) -> Tensor:
        return self.table[self.key]


def has_meta_tensors(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


class MetaInitialiser:
    """Initialisers see whole tensors, so they may use shapes, slices and any random numbers.

    They run as in a constructor, children first. A parent's runs once for each part below it, with
    all other tensors hidden on the meta device, where writing to them does nothing.
    """

    def __init__(self, model: nn.Module, to_be_loaded: Collection[str]) -> None:
        self._model, self._to_be_loaded = model, to_be_loaded
        self._places = [
            _Place(f"{prefix}.{key}".lstrip("."), module, table, key)
            for prefix, module in model.named_modules()
            for table in (module._parameters, module._buffers)
            for key, tensor in table.items()
            if tensor is not None
        ]

    def fill(self, part: nn.Module, device: torch.device) -> None:
        inside = set(part.modules())
        places = [p for p in self._places if p.module in inside and p.tensor.is_meta]
        if not places:
            return
        for place in places:
            if isinstance(place.tensor, DTensor) or "lora_" in place.name:
                self._require_loading(place, "has an initialiser that cannot be found")
        ties = {place.tensor: place for place in reversed(places)}
        firsts = [ties[place.tensor] for place in places]
        marked = {tensor: _like(tensor, device).fill_(_marker(tensor)) for tensor in ties}
        names = {place.name for place in places}
        hidden = [(p, p.tensor) for p in self._places if p.name not in names]
        for place in places:
            place.table[place.key] = _as_same_kind(marked, place.tensor)
        try:
            for place, tensor in hidden:
                place.table[place.key] = _as_same_kind({tensor: _like(tensor, "meta")}, tensor)
            with torch.no_grad(), torch.device(device):
                for initialise in _initialisers(self._model, {p.module for p in places}, None):
                    initialise()
        finally:
            for place, tensor in hidden:
                place.table[place.key] = tensor
        for place, first in zip(places, firsts, strict=True):
            place.table[place.key] = first.tensor  # an initialiser may have put in a new tensor
            if _is_marked(place.tensor):
                self._require_loading(place, "gets no value from an initialiser")

    def _require_loading(self, place: _Place, problem: str) -> None:
        if place.name not in self._to_be_loaded or isinstance(place.tensor, DTensor):
            raise ValueError(
                f"{place.name!r} is on the meta device, and {problem}. Give "
                f"{type(place.module).__name__} a reset_parameters() method that sets it, or build "
                "that module with real weights."
            )


def _initialisers(
    module: nn.Module, owners: set[nn.Module], inherited: Callable[[nn.Module], Any] | None
) -> Iterator[Callable[[], Any]]:
    """Those of `owners` and of the modules above them."""
    if owners.isdisjoint(module.modules()):
        return
    own = [getattr(module, name, None) for name in _OWN_INITIALISERS]
    if callable(method := getattr(module, _INHERITED_INITIALISER, None)):
        if _required_arguments(method) == 1:
            inherited = method
        else:
            own.append(method)
    for child in module.children():
        yield from _initialisers(child, owners, inherited)
    yield from (each for each in own if callable(each) and not _required_arguments(each))
    if inherited is not None:
        yield lambda: inherited(module)


def _required_arguments(method: Callable[..., Any]) -> int:
    parameters = inspect.signature(method).parameters.values()
    return sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)


def _like(tensor: Tensor, device: torch.device | str) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)


def _as_same_kind(made: dict[Tensor, Tensor], original: Tensor) -> Tensor:
    if isinstance(original, nn.Parameter) and not isinstance(made[original], nn.Parameter):
        made[original] = nn.Parameter(made[original], original.requires_grad)
    return made[original]


def _marker(tensor: Tensor) -> float:
    """A value that no initialiser leaves in every element."""
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.nan
    return True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max


def _is_marked(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.isnan().any():
        return True
    return bool(tensor.numel() and (tensor == _marker(tensor)).all())
