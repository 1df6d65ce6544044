"""Per-example clipping in one backward pass.

Note [Vocabulary]
A *use* is one operation of the forward on a trainable parameter. It runs on a detached parameter,
so the backward computes no weight gradient, and its output passes through a *tap*, which hands the
output's gradient to the use's *rule*. The rule turns that into a *part*: what this use adds to each
example's gradient, either formed or as the two factors of a product. A gradient that reaches a
parameter through autograd is a *leak*: a use that no rule captured.

In shapes, B counts examples and T the rows (tokens, pixels) of one example.
"""
