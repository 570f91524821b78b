"""Gives the tests and the doctests four CPU devices."""

import jax

jax.config.update("jax_num_cpu_devices", 4)
