"""Every operator, one file per family."""
