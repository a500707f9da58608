"""Lays out a checkpoint with shards in torch's distributed checkpoint format, without copying.

That format stores each piece of a tensor as a `torch.save` archive, at an offset in a rank's file.
Giving each archive a fixed size lets rank 0 describe them all before any is written.
"""

import contextlib
import copy
import functools
import hashlib
import json
import math
import pickle
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from lightning_fp8.checkpoint import files, folders
from lightning_fp8.checkpoint.archive import fixed_size
from lightning_fp8.checkpoint.bundles import Share
from lightning_fp8.checkpoint.files import CheckpointError, Location
from lightning_fp8.checkpoint.pickling import host_bytes, split, storage_of_bytes
from lightning_fp8.comm import ranks

VERSION = 1
# In the rest of the checkpoint, this and a tensor's key take its place.
PLACEHOLDER = "\0stored apart: "
_MARK = "lightning_fp8 sharded"
_NO_TOKEN = "f" * 16
_PICKLED_SHARD = b"ctorch.distributed.tensor\nDTensor\n"
Place = tuple[str, ...]


def as_sharded(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Every rank must save the result, to the same path. The mark survives a copy of the dict."""
    return {**checkpoint, _MARK: True}


def holds_shards(state: Any) -> bool:
    if not isinstance(state, dict):
        return False
    is_trainers = "pytorch-lightning_version" in state
    weights = state.get("state_dict", {}).values() if is_trainers else ()
    return _MARK in state or DTensor in map(type, weights)


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """If the block raises on one rank it raises on all, so that all can go on to another save."""
    try:
        yield
    except Exception as error:
        ranks.from_every_rank(str(error))
        raise
    for failure in filter(None, ranks.from_every_rank(None)):
        raise CheckpointError(failure)


class Shards(NamedTuple):
    """What one rank writes, in the order that `folders.write_part` takes."""

    sources: list[UntypedStorage]
    part: Share


class _Piece(NamedTuple):
    key: str
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    size: int  # of its archive


def map_values(value: Any, change: Callable[[Place, Any], Any], place: Place = ()) -> Any:
    """Unlike torch's trees, it keeps dict subclasses and their attributes, such as `_metadata`."""
    if isinstance(value, dict):
        new = {key: map_values(old, change, (*place, str(key))) for key, old in value.items()}
        if changed := [key for key, old in value.items() if new[key] is not old]:
            value = copy.copy(value)
            for key in changed:
                value[key] = new[key]
        return value
    if type(value) in (list, tuple):
        items = [map_values(old, change, (*place, str(index))) for index, old in enumerate(value)]
        return (
            value if all(a is b for a, b in zip(items, value, strict=True)) else type(value)(items)
        )
    return change(place, value)


class _Tensors:
    """Takes the shards and the whole `state_dict` out of a checkpoint."""

    def __init__(self) -> None:
        self.by_key: dict[str, Any] = {}
        # Each place's name, its path, and its tensor's key. Tied weights have several.
        self.places: dict[str, tuple[tuple, str]] = {}
        self._keys: dict[int, str] = {}

    def take(self, place: Place, value: Any) -> Any:
        is_plain = (
            type(value) is Tensor and value.layout is torch.strided and not value.is_quantized
        )
        if not (isinstance(value, DTensor) or (is_plain and place[:-1] == ("state_dict",))):
            return value
        while (name := ".".join(place)) in self.places:
            place = *place[:-1], f"{place[-1]}'"
        key = self._keys.setdefault(id(value), name)
        self.by_key[key], self.places[name] = value, (place, key)
        return PLACEHOLDER + key


def lay_out(checkpoint: dict[str, Any], location: Location) -> Shards:
    """All ranks must call it."""
    tensors = _Tensors()
    rest = map_values({k: v for k, v in checkpoint.items() if k != _MARK}, tensors.take)
    if dist.get_rank() == 0 and location.fs is None:
        files.remove_stale_files(Path(location.path).parent)
    return _lay_out(tensors, rest)


def lay_out_for_torch(state: dict[str, Any]) -> Shards:
    """Like `lay_out`, but with every value where torch's own loader looks for it."""
    tensors = _Tensors()
    tensors.by_key, paths = flatten_state_dict(state)
    tensors.places = {key: (path, key) for key, path in paths.items()}
    return _lay_out(tensors, None)


def _lay_out(tensors: _Tensors, rest: Any) -> Shards:
    rank = dist.get_rank()
    sources: list[UntypedStorage] = []
    pieces = []
    # The shards come first, since only for those are the ranks sure to count alike.
    sharded = sorted(key for key, tensor in tensors.by_key.items() if isinstance(tensor, DTensor))
    for index, key in enumerate([*sharded, *sorted(tensors.by_key.keys() - sharded)]):
        if (own := _own_piece(tensors.by_key[key], index)) is not None:
            *storages, pickled = split(own[0])
            (storage,) = storages or [storage_of_bytes([b"0"])]  # a plain value has none
            sources += pickled, storage
            size = fixed_size(pickled.nbytes() + storage.nbytes())
            pieces.append(_Piece(key, own[1], _form(own[0])[0], size))
    forms = {key: _form(value) for key, value in tensors.by_key.items()}
    own_layout = _digest((pieces, forms, tensors.places))
    names = files.temporary_name(), secrets.token_hex(len(_NO_TOKEN) // 2), list(_descriptions)
    by_rank = ranks.from_every_rank(
        (_digest([(key, forms[key]) for key in sharded]), own_layout, None if rank else names)
    )
    keys, layouts, ((staging_name, token, described), *_) = zip(*by_rank, strict=True)
    if len(set(keys)) > 1:
        raise RuntimeError(
            "The ranks put different sharded tensors into the checkpoint. Each holds only a part, "
            "so add them on every rank, and not on rank 0 alone."
        )
    layout = _digest(layouts)
    if layout not in described:
        all_pieces: Any = None if rank else [None] * len(by_rank)
        dist.gather_object(pieces, all_pieces, dst=0)
        if rank == 0:
            if len(_descriptions) >= _KEPT_DESCRIPTIONS:
                _descriptions.clear()
            _descriptions[layout] = _describe(tensors, forms, all_pieces)
    if rank == 0:
        sources += _rank_zero_sources(rest, token, *_descriptions[layout])
    slots = [piece.size for piece in pieces]
    part = folders.Part(staging_name, token, rank, len(by_rank), slots, ranks.PATIENCE_SECONDS)
    return Shards(sources, part)


# Describing every rank's pieces is slow, and a run saves the same few layouts again and again.
_descriptions: dict[str, tuple[bytes, Tensor]] = {}
_KEPT_DESCRIPTIONS = 4


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _form(value: Any) -> tuple[tuple[int, ...], str, bool]:
    if isinstance(value, Tensor):
        return tuple(value.shape), str(value.dtype), _is_split(value)
    return (), "pickle", False


def _is_split(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and not all(
        placement.is_replicate() or placement.is_partial() for placement in tensor.placements
    )


_shape_and_corner = functools.lru_cache(maxsize=1024)(compute_local_shape_and_global_offset)


def _own_piece(tensor: Any, index: int) -> tuple[Any, tuple[int, ...]] | None:
    """What this rank writes of `tensor`, and where that starts. Replicas take turns."""
    if not isinstance(tensor, Tensor):
        return None if dist.get_rank() else (tensor, ())
    if isinstance(tensor, DTensor):
        mesh, placements = tensor.device_mesh, tensor.placements
        if any(placement.is_partial() for placement in placements):
            placements = tuple(Replicate() if p.is_partial() else p for p in placements)
            tensor = tensor.redistribute(mesh, placements)
        replicated = (dim for dim, placement in enumerate(placements) if placement.is_replicate())
        if any(mesh.get_local_rank(dim) != index % mesh.size(dim) for dim in replicated):
            return None
        local, corner = tensor._local_tensor, _shape_and_corner(tensor.shape, mesh, placements)[1]
    elif dist.get_rank() == 0:
        local, corner = tensor, (0,) * tensor.ndim
    else:
        return None
    if not local.numel():
        return None
    # An archive holds a whole storage, which for a gradient is that of all its neighbours too.
    is_small_view = local.untyped_storage().nbytes() > 2 * local.nbytes
    return local.detach().clone() if is_small_view else local.detach(), tuple(corner)


def _describe(
    tensors: _Tensors, forms: dict[str, tuple], all_pieces: list[list[_Piece]]
) -> tuple[bytes, Tensor]:
    """torch's metadata, and the same in JSON, which is safe to read and gets a checksum."""
    chunks: dict[str, list[tuple]] = {key: [] for key in forms}
    for rank, pieces in enumerate(all_pieces):
        offset = 0
        for piece in pieces:
            chunks[piece.key].append((rank, offset, piece.size, piece.corner, piece.shape))
            offset += piece.size
    for key, (whole_shape, *_) in forms.items():
        if sum(math.prod(shape) for *_, shape in chunks[key]) != math.prod(whole_shape):
            raise CheckpointError(f"The ranks' shards of {key} do not make up the whole tensor.")
    described: dict[str, Any] = {}
    stored, file_names = {}, [folders.shards_name(r, _NO_TOKEN) for r in range(len(all_pieces))]
    for name, (_, key) in tensors.places.items():
        tensor, boxes = tensors.by_key[key], []
        if not isinstance(tensor, Tensor):
            described[name] = dcp.BytesStorageMetadata()
            stored[dcp.MetadataIndex(name)] = _StorageInfo(file_names[0], *chunks[key][0][1:3])
            continue
        for index, (rank, offset, size, corner, shape) in enumerate(chunks[key]):
            boxes.append(dcp.ChunkStorageMetadata(torch.Size(corner), torch.Size(shape)))
            stored[dcp.MetadataIndex(name, corner, index)] = _StorageInfo(
                file_names[rank], offset, size
            )
        properties = dcp.TensorProperties(tensor.dtype)
        described[name] = dcp.TensorStorageMetadata(properties, tensor.shape, boxes)
    paths = {name: place for name, (place, _) in tensors.places.items()}
    about = dcp.StorageMeta(save_id=folders.rest_name(_NO_TOKEN))
    metadata = dcp.Metadata(described, paths, stored, about, CURRENT_DCP_VERSION)
    index_text = json.dumps({key: [*forms[key], chunks[key]] for key in forms})
    return pickle.dumps(metadata), torch.frombuffer(
        bytearray(index_text.encode()), dtype=torch.uint8
    )


def _rank_zero_sources(
    rest: Any, token: str, metadata: bytes, index: Tensor
) -> list[UntypedStorage]:
    *storages, pickled = split({"version": VERSION, "index": index, "checkpoint": rest})
    if _PICKLED_SHARD in bytes(host_bytes(pickled)):
        raise RuntimeError(
            "The checkpoint holds a sharded tensor inside an object, where only rank 0's part "
            "would be saved. Keep sharded tensors in dicts, lists and tuples."
        )
    named = metadata.replace(f"_{_NO_TOKEN}.".encode(), f"_{token}.".encode())
    return [storage_of_bytes([named]), pickled, *storages]
