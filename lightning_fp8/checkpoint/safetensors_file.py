"""Writes and verifies a safetensors file with a checksum in its header. No torch here."""

import functools
import json
import struct
import zlib
from collections.abc import Iterable
from typing import IO, Any

from lightning_fp8.checkpoint.archive import CHUNK

# The name holds the version of the checksum, which is a CRC-32 of all that follows the header.
_CHECKSUM = "lightning_fp8-crc-1"
_PLACEHOLDER = "????????"


def header(tensors: dict[str, tuple[str, Iterable[int], int]]) -> bytes:
    """For each tensor in the file's order: the format's name for its dtype, its shape and bytes."""
    entries: dict[str, Any] = {"__metadata__": {_CHECKSUM: _PLACEHOLDER, "format": "pt"}}
    offset = 0
    for name, (dtype, shape, size) in tensors.items():
        span = [offset, offset := offset + size]
        entries[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": span}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def write_safetensors(file: IO[bytes], head: memoryview, tensors: Iterable[memoryview]) -> None:
    file.write(head)
    checksum = 0
    for tensor in tensors:
        for start in range(0, len(tensor), CHUNK):
            checksum = zlib.crc32(chunk := tensor[start : start + CHUNK], checksum)
            file.write(chunk)
    file.seek(bytes(head).index(_PLACEHOLDER.encode()))
    file.write(b"%08x" % checksum)


def verify_safetensors(file: IO[bytes]) -> None:
    """Other programs' files have no checksum, and pass."""
    (size,) = struct.unpack("<Q", file.read(8))
    expected = json.loads(file.read(size)).get("__metadata__", {}).get(_CHECKSUM)
    if expected is not None:
        checksum = 0
        for chunk in iter(functools.partial(file.read, CHUNK), b""):
            checksum = zlib.crc32(chunk, checksum)
        if f"{checksum:08x}" != expected:
            raise ValueError("Bad CRC-32 for the tensors")
