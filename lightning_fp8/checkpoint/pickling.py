"""Splits a state into a pickle and the storages that it refers to, as `torch.save` does.

torch's own reduction of a tensor takes ten times as long as copying a small one. So the pickler
leaves a marker for each plain tensor, and opcodes made once for each kind of view replace it.
"""

import ctypes
import functools
import io
import pickle
import secrets
import struct
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, UntypedStorage, strided
from torch._utils import _rebuild_tensor_v2, _rebuild_tensor_v3
from torch.serialization import location_tag
from torch.storage import TypedStorage, _dtype_to_storage_type_map

_PROTOCOL = 2  # what `weights_only` reads. It has no frames, so opcodes can be spliced.
# Newer dtypes, such as fp8, have no class. Their storages are saved as bytes.
_STORAGE_CLASSES = {
    dtype: getattr(torch, name) for dtype, name in _dtype_to_storage_type_map().items()
}
_MARKER = secrets.randbits(128)
_MARKER_OPCODES = pickle.dumps(_MARKER, _PROTOCOL)[2:-1] + pickle.BINPERSID


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        # Each storage's key, and the dtype that it was first met with.
        self.storages: dict[UntypedStorage, tuple[int, torch.dtype | None]] = {}
        self.tensors: list[Tensor] = []
        # Four for each tensor: what comes before its marker, and the three parts that replace it.
        self.pieces: list[bytes] = []

    def persistent_id(self, value: Any) -> int | tuple | None:
        kind = type(value)
        if kind is Tensor and _is_plain(value):
            storage, dtype = value.untyped_storage(), value.dtype
            key, saved_as = self.storages.setdefault(storage, (len(self.storages), dtype))
            before, after = _tensor_opcodes(
                saved_as, "cpu" if value.is_cpu else location_tag(storage), storage.nbytes(),
                dtype, value.storage_offset(), value.shape, value.stride(),
            )  # fmt: skip
            self.tensors.append(value)
            self.pieces += b"", before, _key_opcodes(key), after
            return _MARKER
        if kind is UntypedStorage:
            return self._reference(value, None)
        if kind is TypedStorage:
            storage = value._untyped_storage
            if storage in self.storages and self.storages[storage][1] != value.dtype:
                storage = storage.clone()  # torch would load it with the other dtype
            return self._reference(storage, value.dtype)
        return None

    def _reference(self, storage: UntypedStorage, dtype: torch.dtype | None) -> tuple:
        key, saved_as = self.storages.setdefault(storage, (len(self.storages), dtype))
        return _persistent_id(saved_as, str(key), location_tag(storage), storage.nbytes())

    def keep_identities(self) -> None:
        """Makes a tensor that occurs twice load as one object, through pickle's memo."""
        if len(set(map(id, self.tensors))) == len(self.tensors):
            return
        first_free = len(self.memo.copy())
        slots: dict[int, bytes] = {}
        for index, tensor in enumerate(self.tensors):
            if id(tensor) in slots:
                self.pieces[4 * index + 1 : 4 * index + 4] = (
                    pickle.LONG_BINGET,
                    slots[id(tensor)],
                    b"",
                )
            else:
                slots[id(tensor)] = struct.pack("<I", first_free + index)
                self.pieces[4 * index + 3] += pickle.LONG_BINPUT + slots[id(tensor)]


def _is_plain(tensor: Tensor) -> bool:
    return (
        (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and not (tensor.requires_grad or tensor.__dict__)
    )


def _persistent_id(dtype: torch.dtype | None, key: str, place: str, size: int) -> tuple:
    if dtype and dtype in _STORAGE_CLASSES and size % dtype.itemsize == 0:
        return "storage", _STORAGE_CLASSES[dtype], key, place, size // dtype.itemsize
    return "storage", UntypedStorage, key, place, size


def _opcodes(*values: Any) -> bytes:
    """Opcodes that push `values`, and leave the memo alone."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, _PROTOCOL)
    pickler.fast = True
    pickler.dump((*values, None, None, None))  # more than three, so the tuple has a MARK
    return file.getvalue()[3:-5]


@functools.cache
def _key_opcodes(key: int) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(str(key))) + str(key).encode()


@functools.lru_cache(maxsize=1 << 14)
def _tensor_opcodes(
    saved_as: torch.dtype | None,
    place: str,
    size: int,
    dtype: torch.dtype,
    offset: int,
    shape: torch.Size,
    stride: tuple[int, ...],
) -> tuple[bytes, bytes]:
    """The opcodes that rebuild a tensor, before and after those of its storage's key."""
    tag, kind, _, place, count = _persistent_id(saved_as, "", place, size)
    typed = kind is _STORAGE_CLASSES.get(dtype)
    rebuild, extra = (_rebuild_tensor_v2, ()) if typed else (_rebuild_tensor_v3, (dtype,))
    before = _opcodes(rebuild) + pickle.MARK + pickle.MARK + _opcodes(tag, kind)
    view = _opcodes(offset, tuple(shape), stride, False, OrderedDict(), *extra)
    reference = _opcodes(place, count) + pickle.TUPLE + pickle.BINPERSID
    return before, reference + view + pickle.TUPLE + pickle.REDUCE


def split(state: Any) -> list[UntypedStorage]:
    """The live storages in `state`, and last of all the pickle."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(state)
    pickler.keep_identities()
    pieces = [*pickler.pieces, b""]
    pieces[::4] = file.getvalue().split(_MARKER_OPCODES)
    return [*pickler.storages, storage_of_bytes(pieces)]


def storage_of_bytes(pieces: list[bytes]) -> UntypedStorage:
    return torch.frombuffer(bytearray().join(pieces), dtype=torch.uint8).untyped_storage()


def host_bytes(storage: UntypedStorage) -> memoryview:
    on_host = storage.cpu()
    array: Any = (ctypes.c_char * on_host.nbytes()).from_address(on_host.data_ptr())
    array.owner = on_host
    return memoryview(array).cast("B")
