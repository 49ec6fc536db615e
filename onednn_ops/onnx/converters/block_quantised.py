"""Weights that are quantised in blocks."""
