"""Traced programs, in the form that autocast and the window both rewrite.

`calls` traces a user's function, and `ops` turns the jaxpr into a flat list that can be edited
and run. `control_flow` runs an op again with new bodies, and `flow` follows values into all of
them. For rewrites that change what a loop takes and gives, `loops` opens scans and checkpoints, and
`graph` follows values through those.
"""
