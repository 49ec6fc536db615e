"""The parts of scripts/emulate. They need only the standard library."""
