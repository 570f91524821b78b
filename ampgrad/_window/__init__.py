"""Rewrites the traced program of one micro-batch's loss and gradient, to run a window of them.

`widening` mends the sums that JAX would make in 16 bits. `heads` finds the logits, `rows` proves
that their rows are independent, `chunks` runs them a few rows at a time, and `devices` keeps that
from communicating. `sums` makes each term of a gradient add straight into the window's sum, with
the steps in `terms`. `state` takes what passes between micro-batches out of the way, so that
`groups` can run several at once, and `memory` estimates how many. `schedule` puts these together,
and tells `notes` what it did.
"""
