"""Explaining a run: which leaves overflow, what range gradients have, how replicas drift."""
