"""Sets as bits of 64-bit words, which lie along the first axis of an array."""

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.uint64]
Flags = NDArray[np.bool_]


def pack(flags: Flags) -> Bits:
    """One set for each column, holding the rows in which it is true."""
    rows, columns = flags.shape
    padded = np.zeros((columns, 64 * (rows // 64 + 1)), dtype=bool)
    padded[:, :rows] = flags.T
    return np.ascontiguousarray(np.packbits(padded, axis=1).view(np.uint64).T)


def unpack(sets: Bits, size: int) -> Flags:
    """The members of each set, as `size` flags along a new last axis."""
    octets = np.ascontiguousarray(np.moveaxis(sets, 0, -1)).view(np.uint8)
    return np.unpackbits(octets, axis=-1, count=size).view(bool)


def count(sets: Bits) -> NDArray[np.intp]:
    return np.asarray(np.bitwise_count(sets).sum(axis=0, dtype=np.intp))
