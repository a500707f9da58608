"""Reads a sharded checkpoint, whole or as this rank's shards, and verifies its checksums."""

import contextlib
import functools
import io
import json
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from lightning_fp8.checkpoint import folders
from lightning_fp8.checkpoint.checkpointer import write_now
from lightning_fp8.checkpoint.files import METADATA, CheckpointError, Location, describe
from lightning_fp8.checkpoint.loading import load_file, load_verified, verify
from lightning_fp8.checkpoint.sharded import PLACEHOLDER, VERSION, map_values
from lightning_fp8.kernels.layout import ceil_div
from lightning_fp8.nn.history import check_version

_mesh: ContextVar[DeviceMesh | None] = ContextVar("mesh", default=None)


@contextlib.contextmanager
def loading_onto(mesh: DeviceMesh) -> Iterator[None]:
    """In here, tensors that were saved as shards load as this rank's shards, and not whole."""
    token = _mesh.set(mesh)
    try:
        yield
    finally:
        _mesh.reset(token)


def is_folder(location: Location) -> bool:
    if location.fs is None:
        return os.path.isdir(location.path)
    location.fs.invalidate_cache()
    return (location.is_object_store and location.fs.isdir(location.path)) or location.child(
        METADATA
    ).exists()


def load_sharded(folder: Location, weights_only: bool | None) -> Any:
    """All tensors are on the CPU."""
    while token := folders.token_of(folder):
        try:
            return _load(folder, token, _mesh.get(), weights_only)
        except FileNotFoundError as error:
            if folders.token_of(folder) == token:  # or else a run has just saved over it
                raise CheckpointError(
                    f"Checkpoint {folder.path} is damaged or incomplete ({describe(error)}). Load "
                    "another copy or an earlier checkpoint."
                ) from error
    raise CheckpointError(
        f'{folder.path} is not a whole checkpoint from "fp8_fsdp": its {METADATA} file is missing, '
        "damaged or another program's. Check the path, and that hidden files were copied with it."
    )


def _rest_and_index(folder: Location, token: str, weights_only: bool | None) -> tuple[Any, Any]:
    rest_file = folder.child(folders.rest_name(token))
    rest = load_verified(rest_file, map_location="cpu", weights_only=weights_only)
    check_version(rest["version"], VERSION)
    return rest, json.loads(bytes(rest["index"].numpy()))


def verify_shards(folder: Location, turn: int, turns: int) -> None:
    """Checks this rank's share of the files, if the folder is ours and so has checksums."""
    if token := folders.token_of(folder):
        for *_, chunks in _rest_and_index(folder, token, True)[1].values():
            for rank, offset, size, *_ in chunks:
                if rank % turns == turn:
                    file = folder.child(folders.shards_name(rank, token))
                    verify(io.BytesIO(file.read(offset, size)), file)


def _load(folder: Location, token: str, mesh: DeviceMesh | None, weights_only: bool | None) -> Any:
    rest, index = _rest_and_index(folder, token, weights_only)

    @functools.cache  # so that tied weights stay one tensor
    def read(key: str) -> Tensor:
        shape, dtype, was_split, chunks = index[key]
        whole = torch.empty(
            shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device="meta"
        )
        if mesh is None or not was_split:
            return _read_rows(folder, token, chunks, whole, 0)
        share = ceil_div(len(whole), mesh.shape[-1])
        start = share * mesh.get_local_rank(mesh.ndim - 1)
        local = _read_rows(folder, token, chunks, whole[start : start + share], start)
        placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
        return DTensor.from_local(
            local, mesh, placements, shape=whole.shape, stride=whole.stride()
        ).cpu()

    def put_back(_: object, value: Any) -> Any:
        is_placeholder = isinstance(value, str) and value.startswith(PLACEHOLDER)
        return read(value.removeprefix(PLACEHOLDER)) if is_placeholder else value

    return map_values(rest["checkpoint"], put_back)


def _read_rows(
    folder: Location, token: str, chunks: list[list], like: Tensor, start: int
) -> Tensor:
    """As many rows as `like` has, from row `start` on. It reads no other chunks than theirs."""
    rows = torch.empty_like(like, device="cpu")
    for rank, offset, size, corner, shape in chunks:
        first, count = (corner[0] - start, shape[0]) if shape else (0, 1)
        if first + count <= 0 or first >= len(torch.atleast_1d(rows)) or not rows.numel():
            continue
        file = folder.child(folders.shards_name(rank, token))
        chunk = load_file(
            io.BytesIO(file.read(offset, size)), file, map_location="cpu", weights_only=True
        )
        others = (
            slice(low, low + length) for low, length in zip(corner[1:], shape[1:], strict=True)
        )
        target = torch.atleast_1d(rows)[max(first, 0) : first + count, *others]
        target.copy_(torch.atleast_1d(chunk)[max(-first, 0) :][: len(target)])
    return rows


def consolidate(
    folder: str | os.PathLike[str],
    file: str | os.PathLike[str] | None = None,
    *,
    weights_only: bool | None = None,
) -> str:
    """Joins a sharded checkpoint into one ordinary file, in one process, and returns its path.

    By default the file is beside the folder, with ".consolidated" added to its name.
    """
    source = Location.of(folder)
    if source.is_file():
        raise CheckpointError(f"{source.path} is one file already, so load it as it is.")
    target = Location.of(f"{source.path.rstrip('/')}.consolidated" if file is None else file)
    write_now(load_sharded(source, weights_only), target)
    return target.path
