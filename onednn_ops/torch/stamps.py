"""Notices that weights have changed, in about a tenth of a microsecond each."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from onednn_ops.base.dtypes import U8, Array
from onednn_ops.torch.tensors import as_array

# A write through `.data` or `.numpy()` leaves no mark but the values. The smallest weights are
# compared whole, up to this many bytes in all, and the others at a few places.
WHOLE_BYTES = 1 << 17
PLACES, PLACE_BYTES = (0.0, 0.382, 1.0), 64

_address, _version = torch.Tensor.data_ptr, attrgetter("_version")


def _memory(array: Array) -> memoryview:
    """The bytes from its first item to its last."""
    items = array.view(f"u{array.itemsize}")
    start, end = byte_bounds(items)
    return as_strided(items, ((end - start) // items.itemsize,), (items.itemsize,)).view(U8).data


def _samples(memories: Sequence[memoryview]) -> list[list[memoryview]]:
    samples, room = [[memory] for memory in memories], WHOLE_BYTES
    for i, memory in sorted(enumerate(memories), key=lambda pair: len(pair[1])):
        room -= len(memory)
        if room < 0 and len(memory) > PLACE_BYTES:
            starts = (int(place * (len(memory) - PLACE_BYTES)) for place in PLACES)
            samples[i] = [memory[start : start + PLACE_BYTES] for start in starts]
    return samples


class Stamp:
    """The state of some tensors. It holds their memory, so no other tensor can get its address."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        # Not of the tensors themselves, which must be free to die.
        self.arrays = [as_array(tensor.detach()) for tensor in tensors]
        self._addresses = [*map(_address, tensors)]
        self._versions = _versions(tensors)
        self._samples = _samples([*map(_memory, self.arrays)])
        self._pieces = [piece for pieces in self._samples for piece in pieces]
        self._values = b"".join(self._pieces)

    def fits(self, tensors: Sequence[torch.Tensor]) -> bool:
        # Addresses go first: share_memory_() and resize_() free the memory that was sampled.
        return (
            [*map(_address, tensors)] == self._addresses
            and _versions(tensors) == self._versions
            and b"".join(self._pieces) == self._values
        )

    def changed(self, tensors: Sequence[torch.Tensor]) -> set[int]:
        """The positions of those that no longer fit."""
        changed, start = set(), 0
        for i, version in enumerate(_versions(tensors)):
            end = start + sum(map(len, self._samples[i]))
            marked = _address(tensors[i]) != self._addresses[i] or version != self._versions[i]
            if marked or b"".join(self._samples[i]) != self._values[start:end]:
                changed.add(i)
            start = end
        return changed


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return [*map(_version, tensors)]
    except RuntimeError:  # those made in inference mode count none
        return [-1 if tensor.is_inference() else tensor._version for tensor in tensors]
