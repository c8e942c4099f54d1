"""What happens to an engine in a child of `fork`, which has the parent's memory and none of its threads."""

import ctypes
import os
import weakref

_holders: "weakref.WeakSet[object]" = weakref.WeakSet()


def never_free_in_a_child(holder: object) -> None:
    """For an object that owns threads or a device. Freeing it in a child would wait for them for ever."""
    _holders.add(holder)


def _leak_the_holders() -> None:
    for holder in _holders:
        # Unlike a reference in a list, this one outlasts the interpreter's exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_the_holders)
