"""Reading a compressed file as a stream."""

import gzip
import io
import lzma
from functools import partial
from typing import IO, Any

import pyarrow as pa

BUFFER_BYTES = 2**18


def decompressed(raw: IO[bytes], codec: str | None) -> IO[bytes]:
    # Arrow's gzip takes the zeros with which tapes and block stores pad a file for damage.
    reader: Any = {"xz": _XzStreams, "gzip": gzip.open}.get(
        codec or "", partial(pa.CompressedInputStream, compression=codec)
    )
    return io.BufferedReader(reader(raw), BUFFER_BYTES) if codec else raw


class _XzStreams(io.RawIOBase):
    """`lzma.LZMAFile` ends without a word at the padding that the format allows between streams, or at damage there."""

    def __init__(self, raw: IO[bytes]) -> None:
        self.raw, self.stream = raw, lzma.LZMADecompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self.stream.eof:
                data = self.stream.unused_data
                while not (data := data.lstrip(b"\0")):
                    if not (data := self.raw.read(BUFFER_BYTES)):
                        return 0
                self.stream = lzma.LZMADecompressor()
            elif self.stream.needs_input and not (data := self.raw.read(BUFFER_BYTES)):
                raise EOFError("it ends in the middle of a stream")
            if text := self.stream.decompress(data, len(buffer)):
                buffer[: len(text)] = text
                return len(text)
