"""Checksums, computed as the bytes go by."""

import hashlib
import zlib
from typing import Self

from gapfit.stagers.base import CHUNK


def kind_of(checksum: str) -> str:
    return checksum.partition(":")[0]


class Digest:
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._hash = None if kind == "adler32" else hashlib.new(kind, usedforsecurity=False)
        self._adler = 1

    def update(self, chunk: bytes) -> None:
        if self._hash:
            self._hash.update(chunk)
        else:
            self._adler = zlib.adler32(chunk, self._adler)

    def read(self, path: str, size: int) -> Self:
        """Take in the start of a file."""
        with open(path, "rb", buffering=0) as file:
            while size and (chunk := file.read(min(CHUNK, size))):
                self.update(chunk)
                size -= len(chunk)
        return self

    def __str__(self) -> str:
        return f"{self.kind}:{self._hash.hexdigest() if self._hash else f'{self._adler:08x}'}"
