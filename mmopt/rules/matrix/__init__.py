"""Rules that need more than per-element arithmetic and one pass of sums, as torch code.

A formula gets float32 or float64 tensors, and may change `x.param` and its state in place, but not
`x.grad`. If `x.batched`, their first axis runs over several parameters of one shape. A rule that
`waits` is never batched.

`x.rate` is what has been multiplied into `lr`. It and `x.step` are numbers where the formula may
read values on the host, which is on a CPU or if the rule `waits`. Elsewhere they are 0-d tensors.
"""
