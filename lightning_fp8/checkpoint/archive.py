"""Writes and verifies the zip file that `torch.load` reads. The writer uses it, so: no torch."""

import struct
import sys
import zipfile
import zlib
from collections.abc import Iterable
from typing import IO, Any

# torch takes any folder name. Ours holds the version of the checksum in the archive's comment.
FOLDER = "lightning_fp8-archive-1/"
ALIGNMENT = 64  # for `torch.load(mmap=True)`
CHUNK = 1 << 20  # still in the cache when it is written, after its checksum was taken
_HEADER_SIZE, _ZIP64_FIELD_SIZE = 30, 20
_CHECKSUM_PLACEHOLDER = b"????????"
_END_RECORD = b"PK\x05\x06"
_MOST_OVERHEAD = 1536  # of an archive with one storage
_LEGACY_START = b"\x80\x02\x8a\x0a"


class _Output:
    """Takes the checksum of every byte outside the records, which zip itself leaves unguarded."""

    def __init__(self, file: IO[bytes], size: int | None) -> None:
        self._file, self._size, self._position, self._checksum = file, size, 0, 0
        self.in_record = False

    def write(self, data: Any) -> int:
        if data is _CHECKSUM_PLACEHOLDER:
            data = b"%08x" % self._checksum
        elif not self.in_record:
            if self._size is not None and data.startswith(_END_RECORD):
                # It ends with the comment's length. Spaces in the comment make up the size.
                length = self._size - self._position - len(data)
                spaces = b" " * (length - len(_CHECKSUM_PLACEHOLDER))
                assert spaces
                data = data[:-2] + struct.pack("<H", length) + spaces
            self._checksum = zlib.crc32(data, self._checksum)
        self._file.write(data)
        self._position += len(data)
        return len(data)

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        pass

    close = flush


def fixed_size(contents: int) -> int:
    """A size that an archive can be given, if its pickle and one storage have this many bytes."""
    return contents + -contents % ALIGNMENT + _MOST_OVERHEAD


def write_archive(
    file: IO[bytes], pickled: memoryview, storages: Iterable[memoryview], size: int | None = None
) -> None:
    """Writes front to back with no copy of the data, so `file` may be an upload."""
    output = _Output(file, size)
    with zipfile.ZipFile(output, "w") as archive:
        archive.comment = _CHECKSUM_PLACEHOLDER

        def add(name: str, data: memoryview) -> None:
            info = zipfile.ZipInfo(FOLDER + name)
            before_padding = _HEADER_SIZE + len(info.filename) + _ZIP64_FIELD_SIZE + 4
            padding = -(output.tell() + before_padding) % ALIGNMENT
            info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as record:
                output.in_record = True
                for start in range(0, len(data), CHUNK):
                    record.write(data[start : start + CHUNK])
                output.in_record = False

        add("data.pkl", pickled)
        add("byteorder", memoryview(sys.byteorder.encode()))
        for key, storage in enumerate(storages):
            add(f"data/{key}", storage)
        add("version", memoryview(b"3\n"))


def verify_archive(file: IO[bytes]) -> None:
    """Raises if a checksum fails. `torch.save`'s files have them for their records alone."""
    if file.read(len(_LEGACY_START)) == _LEGACY_START:
        return  # torch's format from before zip has none
    with zipfile.ZipFile(file) as archive:
        records = archive.infolist()
        ours = any(record.filename.startswith(FOLDER) for record in records)
        for info in records:
            if ours or info.CRC:  # `torch.save` can be told to write zeros
                with archive.open(info) as record:
                    while record.read(CHUNK):
                        pass
    if ours:
        _verify_headers(file, records)


def _verify_headers(file: IO[bytes], records: list[zipfile.ZipInfo]) -> None:
    checksum = file.seek(0)
    for info in records:
        headers = file.read(info.header_offset + _HEADER_SIZE - file.tell())
        headers += file.read(sum(struct.unpack("<HH", headers[-4:])))
        checksum = zlib.crc32(headers, checksum)
        file.seek(info.file_size, 1)
    rest, size = file.read(), len(_CHECKSUM_PLACEHOLDER)
    if b"%08x" % zlib.crc32(rest[:-size], checksum) != rest[-size:]:
        raise zipfile.BadZipFile("Bad CRC-32 for the archive's headers")
