"""Per-example clipping in one backward pass.

Note [Vocabulary]
A *use* is one operation of the forward on a trainable parameter. It runs on a detached parameter,
so the backward computes no weight gradient, and its output passes through a *tap*, which hands the
output's gradient to the use's *rule*. The rule turns that into a *part*: what this use adds to each
example's gradient, either formed or as the two factors of a product.

An operation with no rule leaves its parameter attached, which is a *leak*. That parameter takes the
*general* path, with one *sweep* for each example. A sweep is one run of the model's backward.

A tensor is *shared* if it holds nothing of the examples, as parameters and positions do.

In shapes, B counts examples and T the rows (tokens, pixels) of one example.
"""
