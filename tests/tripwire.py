"""A relay in front of the store that does something at a chosen request or answer."""

import contextlib
import re
import socket
import threading

#: The request with which a member enters each phase of a check-in: its type, lengths and key.
_PHASES = {
    "arrival": rb"\x02.{8}[ -~]*/head",
    "check-in": rb"\x06.{16}[ -~]*/(Full|Go)",
    # It is the answer to this one that is held back.
    "connect": rb"\x02.{8}[ -~]*/Go",
    "commit": rb"\x04.{8}[ -~]*/Tally",
}


class Tripwire:
    def __init__(self, store_port):
        self._store_port, self._left, self._action = store_port, None, None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.port = self._listener.getsockname()[1]
        self.tripped, self._released = threading.Event(), threading.Event()
        self._phase, self._holds_next_answer = None, False
        #: What is passed on in place of each request.
        self.alter = lambda data: data
        threading.Thread(target=self._accept, daemon=True).start()

    def arm(self, answers, action):
        """The action comes just before that answer is passed on."""
        self._action, self._left = action, answers

    def hold_at(self, phase, action=lambda: None):
        """The member gets no further than that phase until `release`."""
        self._action, self._phase = action, phase

    def release(self):
        self._released.set()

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
                if self._is_held(data, are_answers):
                    self._action()
                    self.tripped.set()
                    self._released.wait()
                target.sendall(data if are_answers else self.alter(data))
            target.shutdown(socket.SHUT_WR)

    def _is_held(self, data, are_answers):
        if are_answers:
            is_held, self._holds_next_answer = self._holds_next_answer, False
            return is_held
        if self._phase is None or not re.search(_PHASES[self._phase], data, re.S):
            return False
        self._holds_next_answer, self._phase = self._phase == "connect", None
        return not self._holds_next_answer

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
        self.release()
