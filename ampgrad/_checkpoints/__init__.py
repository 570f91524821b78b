"""Resuming from checkpoints: of the same run, another replica count, or plain Optax."""
