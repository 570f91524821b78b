"""Trains a small transformer with every wrapper. Run it with `python -m ampgrad.demo`."""


class DemoError(Exception):
    """Bad input, with a one-line message that names the cause and the fix."""
