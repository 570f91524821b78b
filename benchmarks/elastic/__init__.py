"""Replicas as real processes, which are killed, stopped and slowed down."""
