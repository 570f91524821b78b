"""Gradients of a scaled loss, for one batch or for a window of micro-batches."""
