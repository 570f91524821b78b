"""Wrappers that may skip a step. Each file is a whole guard: its state, rule and factory."""
