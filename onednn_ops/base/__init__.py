"""Errors, dtypes, array specs, layouts and settings: what every other layer speaks in."""
