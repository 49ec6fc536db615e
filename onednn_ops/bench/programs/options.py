"""Option prices. They have a module to themselves because they need SciPy."""

import numpy as np
from scipy.special import erf

from onednn_ops.bench.programs import Doubles


def black_scholes(
    spot: Doubles, strike: Doubles, years: Doubles, rate: float, volatility: float
) -> tuple[Doubles, Doubles]:
    """The prices of European calls and puts."""
    spread = volatility * np.sqrt(years)
    d1 = (np.log(spot / strike) + (rate + 0.5 * volatility**2) * years) / spread
    d2 = d1 - spread
    n1 = 0.5 * (1 + erf(d1 / np.sqrt(2)))
    n2 = 0.5 * (1 + erf(d2 / np.sqrt(2)))
    discounted = strike * np.exp(-rate * years)
    call = spot * n1 - discounted * n2
    return call, call - spot + discounted
