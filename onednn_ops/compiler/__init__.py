"""Whole graphs: simplified and fused once, then lowered to one plan for each shape."""
