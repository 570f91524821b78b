"""Runs an optimizer's matrix products once for each matrix, on the device that owns it."""
