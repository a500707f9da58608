"""Splits a state into a pickle and the storages that it refers to, as `torch.save` does."""

import ctypes
import io
import pickle
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._utils import _rebuild_tensor_v2, _rebuild_tensor_v3
from torch.serialization import DEFAULT_PROTOCOL, location_tag
from torch.storage import TypedStorage, _dtype_to_storage_type_map

# Newer dtypes, such as fp8, have no class. Their storages are saved as bytes.
_STORAGE_CLASSES = {
    dtype: getattr(torch, name) for dtype, name in _dtype_to_storage_type_map().items()
}


class _Reference(tuple):
    """The persistent id of a storage, in the form that `torch.load` takes."""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, DEFAULT_PROTOCOL)
        self.storages: list[UntypedStorage] = []
        self._references: dict[UntypedStorage, tuple[_Reference, torch.dtype | None]] = {}

    def _refer(
        self, storage: UntypedStorage, dtype: torch.dtype | None, on_cpu: bool = False
    ) -> tuple[_Reference, torch.dtype | None]:
        """The reference to `storage`, and the dtype that it was first saved with."""
        known = self._references.get(storage)
        if known is None:
            key, place = str(len(self.storages)), "cpu" if on_cpu else location_tag(storage)
            if dtype and dtype in _STORAGE_CLASSES and storage.nbytes() % dtype.itemsize == 0:
                kind, count = _STORAGE_CLASSES[dtype], storage.nbytes() // dtype.itemsize
            else:
                kind, count, dtype = UntypedStorage, storage.nbytes(), None
            known = _Reference(("storage", kind, key, place, count)), dtype
            self._references[storage] = known
            self.storages.append(storage)
        return known

    def persistent_id(self, value: Any) -> tuple | None:
        kind = type(value)
        if kind is _Reference:
            return tuple(value)
        if kind is UntypedStorage:
            return tuple(self._refer(value, None)[0])
        if kind is TypedStorage:
            storage = value._untyped_storage
            reference, dtype = self._refer(storage, value.dtype)
            if dtype != value.dtype:  # torch would load it with the other dtype
                reference, _ = self._refer(storage.clone(), value.dtype)
            return tuple(reference)
        return None

    def reducer_override(self, tensor: Any) -> Any:
        """Plain tensors skip torch's own reduction, which takes several times as long."""
        if type(tensor) is not Tensor or not _is_plain(tensor):
            return NotImplemented
        dtype = tensor.dtype
        reference, saved_as = self._refer(tensor.untyped_storage(), dtype, tensor.is_cpu)
        view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        arguments: tuple = reference, *view, tensor.requires_grad, OrderedDict()
        if saved_as is dtype:
            return _rebuild_tensor_v2, arguments
        return _rebuild_tensor_v3, (*arguments, dtype)


def _is_plain(tensor: Tensor) -> bool:
    return (
        (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and not tensor.__dict__
    )


def split(state: Any) -> list[UntypedStorage]:
    """The live storages in `state`, and last of all the pickle."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(state)
    pickled = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    return [*pickler.storages, pickled.untyped_storage()]


def host_bytes(storage: UntypedStorage) -> memoryview:
    on_host = storage.cpu()
    array: Any = (ctypes.c_char * on_host.nbytes()).from_address(on_host.data_ptr())
    array.owner = on_host
    return memoryview(array).cast("B")
