"""Mixed precision per operation.

`tracing` turns a call into a jaxpr, which `_jaxpr` makes a flat list of ops. A `survey` of the
whole program finds the matmuls of `losses`, from the `meanings` of its values. Under a `policy`,
`widening` moves sensitive ops that were traced in 16 bits to fp32, `narrowing`, `matmuls` and
`biases` decide what runs in 16 bits, and `casts` rewrites the list. The `interpreter` runs it, with
`sums` for what loops and derivatives add up, `recompute` for fp32 stretches, and
`custom_derivatives` for custom rules. `regions` and `module_scopes` find what the user keeps in
fp32, and `report` counts the outcome, with `flops`.
"""
