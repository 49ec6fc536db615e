"""Whole programs with `jit`, which run as scripts and are timed by the suite of that name."""
