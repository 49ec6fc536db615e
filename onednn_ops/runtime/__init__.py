"""Tensors, plans, threads and packed weights: the Python side of csrc/runtime."""
