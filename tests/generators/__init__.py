"""Seeded programs for the tests and for scripts/soak.py."""
