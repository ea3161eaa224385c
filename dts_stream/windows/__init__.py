"""Readings to grid to windows. NumPy only: no clock and no I/O."""
