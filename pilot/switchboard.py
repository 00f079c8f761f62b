"""Any number of descriptors behind one, each with a function to call when it is ready."""

import os
import select
from collections.abc import Callable


class Switchboard:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[], None]] = {}
        self.descriptor = self._epoll.fileno()

    def add(self, descriptor: int, handler: Callable[[], None], events: int = select.EPOLLIN) -> None:
        os.set_blocking(descriptor, False)
        self._epoll.register(descriptor, events)
        self._handlers[descriptor] = handler

    def remove(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None):
            self._epoll.unregister(descriptor)

    def close(self, descriptor: int) -> None:
        self.remove(descriptor)
        os.close(descriptor)

    def serve(self) -> None:
        for descriptor, _ in self._epoll.poll(0):
            if handler := self._handlers.get(descriptor):
                handler()
