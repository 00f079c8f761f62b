"""The inbox and the journal: append-only files of checksummed frames, with one writer each.

A frame is the mark, a length and a CRC-32 (little-endian, 32 bits each), then a MessagePack list of records.
Files are reopened for each use, since NFS shows another host's writes only then.
"""

import os
import struct
import zlib
from collections.abc import Sequence

import msgspec

from gapfit.payload.errors import GapfitError

INBOX, JOURNAL = "inbox", "journal"
_MARK = b"\xc1gf1"  # the last byte is the format's version
_HEADER = struct.Struct("<4sII")


def frame(records: Sequence[object]) -> bytes:
    body = msgspec.msgpack.encode(records)
    return _HEADER.pack(_MARK, len(body), zlib.crc32(body)) + body


def write_at(path: str, offset: int, data: bytes, *, sync: bool) -> None:
    """Writing the same bytes to the same place twice is harmless, so any write may be repeated."""
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)
        file.flush()
        if sync:
            os.fdatasync(file.fileno())


class Stream[R]:
    """Frames from a pipe, with whatever else an MPI launcher prints between them."""

    def __init__(self, decoder: msgspec.msgpack.Decoder[list[R]]) -> None:
        self._decoder = decoder
        self._data = bytearray()

    def take(self, part: bytes) -> list[R]:
        data, records = self._data, []
        data += part
        while (mark := data.find(_MARK)) >= 0 and (start := mark + _HEADER.size) <= len(data):
            _, length, checksum = _HEADER.unpack_from(data, mark)
            if len(data) < start + length:
                break
            if zlib.crc32(body := bytes(data[start : start + length])) != checksum:
                raise GapfitError("the MPI launcher garbled a message between the pilot and its caller")
            records += self._decoder.decode(body)
            del data[: start + length]
        return records


class Reader[R]:
    def __init__(self, path: str, decoder: msgspec.msgpack.Decoder[list[R]], offset: int = 0) -> None:
        self.path = path
        self.offset = offset
        self._decoder = decoder

    def read(self, *, final: bool = False) -> list[R]:
        """The records that are new. A torn frame is left for later, or passed over if the writer is gone."""
        with open(self.path, "rb", buffering=0) as file:
            file.seek(self.offset)
            data = file.readall()
        records: list[R] = []
        position = 0
        while position + _HEADER.size <= len(data):
            mark, length, checksum = _HEADER.unpack_from(data, position)
            start = position + _HEADER.size
            body = data[start : start + length] if mark == _MARK else b""
            if body and len(body) == length and zlib.crc32(body) == checksum:
                records += self._decoder.decode(body)
                position = start + length
            elif final and (following := data.find(_MARK, position + 1)) > 0:
                position = following
            else:
                break
        self.offset += position
        return records
