"""What a forked child must do with the connections that it inherits: leave them to its parent."""

import ctypes
import os
import socket
import weakref

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def keep_forever(inherited: object) -> None:
    """Never free this, not even at exit.

    A child shares its parent's epoll instance, so the clean-up of an inherited event loop, task or
    transport could take the parent's sockets off it.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def keep_from_children(link: socket.socket) -> socket.socket:
    """A child's copy of a socket would keep the connection open after the parent has closed it."""
    _sockets.add(link)
    return link


def _release_sockets() -> None:
    # Replaced and not closed, since inherited objects still own these descriptors' numbers.
    with open(os.devnull) as nothing:
        for link in list(_sockets):
            if link.fileno() >= 0:
                os.dup2(nothing.fileno(), link.fileno(), inheritable=False)
    _sockets.clear()


os.register_at_fork(after_in_child=_release_sockets)
