"""A pickled state names the module of its classes, and those of format 1 name this one."""

from ampgrad._state import __getattr__ as __getattr__
