"""Gradient accumulation: the wrapper, the sums of a window, and their reduction."""
