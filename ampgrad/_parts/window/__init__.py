"""Gradient accumulation: a window of micro-batches, which closes into one step."""
