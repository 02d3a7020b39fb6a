"""One verifier process for all replicas, since each would hold its own copy of the reference.

A replica's `Verifier` talks to it as to a child of its own, through a socket that it passes over an
inherited channel. So no other program can send it anything to unpickle.
"""

import functools
import hashlib
import pickle
import socket
import sys
import threading
import weakref

from dynamo_graphtok.tokenizer.memory import release_memory
from dynamo_graphtok.tokenizer.reference import Reference
from dynamo_graphtok.tokenizer.verifier import child
from dynamo_graphtok.tokenizer.verifier.shadow import StartChild

_references: weakref.WeakValueDictionary[bytes, Reference] = weakref.WeakValueDictionary()


class _Link:
    """What `Verifier` uses of a child process."""

    def __init__(self, channel: socket.socket) -> None:
        self._socket, far_end = socket.socketpair()
        with far_end:
            socket.send_fds(channel, [b"."], [far_end.fileno()])
        self.stdin, self.stdout = self._socket.makefile("wb"), self._socket.makefile("rb")

    def kill(self) -> None:
        if self._socket.fileno() >= 0:
            self._socket.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        with self._socket, self.stdout, self.stdin:
            pass


def shared_verifier(descriptor: int) -> StartChild:
    """Return what makes a tokenizer use the verifier at the other end of an inherited channel."""
    return functools.partial(_Link, socket.socket(fileno=descriptor))


def _shared(reference: Reference) -> Reference:
    return _references.setdefault(hashlib.sha256(pickle.dumps(reference)).digest(), reference)


def _serve(link: socket.socket) -> None:
    with link, link.makefile("rb") as requests:
        child.serve(requests, link.fileno(), _shared)
    release_memory()


def main() -> None:
    child.lower_priority()
    channel = socket.socket(fileno=int(sys.argv[1]))
    while descriptors := socket.recv_fds(channel, 1, 1)[1]:
        threading.Thread(target=_serve, args=[socket.socket(fileno=descriptors[0])], daemon=True).start()


if __name__ == "__main__":
    main()
