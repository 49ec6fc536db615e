"""oneDNN, our kernels and threads: turns array specs into steps that C can run."""
