"""Kernels of the kinds that people write, each with a plain reference and one ordinary example."""
