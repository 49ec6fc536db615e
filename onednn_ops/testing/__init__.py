"""Checks that two implementations of an operator agree."""
