"""Whole messages between a worker and its guardian, over a socket that never blocks either."""

import os
import struct

_LENGTH = struct.Struct("<I")


class Channel:
    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self.closed = False
        self.unsent = bytearray()
        self._received = bytearray()

    def send(self, message: bytes) -> None:
        self.unsent += _LENGTH.pack(len(message)) + message
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: os.write(self.descriptor, self.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.unsent.clear()  # `receive` finds the end, after whatever the other side still said

    def receive(self) -> list[bytes]:
        try:
            while data := os.read(self.descriptor, 1 << 16):
                self._received += data
            self.closed = True
        except BlockingIOError:
            pass
        except ConnectionError:
            self.closed = True
        messages, buffer = [], self._received
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            messages.append(bytes(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages
