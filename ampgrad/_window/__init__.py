"""Rewrites the traced program of one micro-batch's loss and gradient, to run a window of them.

`schedule` chooses and applies the rewrites, `running` runs the result, and `notes` says what
happened. In the order in which they apply:

- `widening` mends the sums that JAX would make in 16 bits.
- `heads` finds the logits, and `regions` the ops around them, once `labels` has restated some.
  `rows` proves that their rows are independent, `chunks` runs a few rows at a time, and `devices`
  keeps that from communicating.
- `sums` makes each term of a gradient add straight into the window's sum, wherever `linear` allows
  it. `editing` inserts its ops, and `terms` holds their arithmetic.
- `state` takes what passes between micro-batches out of the way, so that `groups` can run several
  at once. `memory` estimates how many.
"""
