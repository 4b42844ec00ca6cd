"""Finds the addresses of C functions, for the executor to call."""

import ctypes
from functools import cache


def address_in(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


@cache
def address(path: str, name: str) -> int:
    """Gives the address of a function in the library at `path`, or in one that it depends on."""
    return address_in(ctypes.CDLL(path), name)
