"""A bounded cache that needs no lock, so it survives threads, forks and finalizers."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

# For arithmetic on shapes, which each layer of a model repeats whenever the input's length is new.
remembered = lru_cache(maxsize=512)


class Cache(dict[Hashable, Any]):
    """A dict that forgets its oldest entries. Reading it costs no more than a dict does."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    def put(self, key: Hashable, value: Any) -> Any:
        if len(self) >= self.capacity:
            for old in list(self)[: len(self) - self.capacity * 7 // 8]:
                self.pop(old, None)
        self[key] = value
        return value
