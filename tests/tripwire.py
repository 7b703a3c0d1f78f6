"""A relay in front of the store that does something at the store's n-th answer."""

import contextlib
import socket
import threading


class Tripwire:
    def __init__(self, store_port):
        self._store_port, self._left, self._action = store_port, None, None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.port = self._listener.getsockname()[1]
        self.tripped = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def arm(self, answers, action):
        """The action comes just before that answer is passed on."""
        self._action, self._left = action, answers

    def disarm(self):
        self._left = None

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(("127.0.0.1", self._store_port))
                self._sockets += [near, far]
                for source, target in ((near, far), (far, near)):
                    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(
                        target=self._forward, args=(source, target, source is far), daemon=True
                    ).start()

    def _forward(self, source, target, are_answers):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if are_answers and self._left is not None:
                    self._left -= 1
                    if self._left == 0:
                        self._action()
                        self.tripped.set()
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
