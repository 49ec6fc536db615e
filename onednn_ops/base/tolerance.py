"""How far a kernel may stray."""

from typing import NamedTuple


class Tolerance(NamedTuple):
    """The error allowed in fp32. `scaled` counts ULPs of the largest result, as sums need."""

    ulps: float = 0
    absolute: float = 0
    scaled: bool = False
