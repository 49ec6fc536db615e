"""Plain NumPy programs, as people write them, for the benchmarks of `jit`. None knows of `jit`."""

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]
Singles = NDArray[np.float32]
Floats = NDArray[np.floating]
Integers = NDArray[np.int64]
