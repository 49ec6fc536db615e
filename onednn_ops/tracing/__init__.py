"""What makes a tracer pass for a NumPy array: NumPy's functions in our operators."""
