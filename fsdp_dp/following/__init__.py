"""Follows the loader's tensors through the user's loop, up to the model and on to the loss.

Note [Following]
The loader yields a tensor subclass, and so does the model. Each operation on one leaves a `Node`
that holds the function and its arguments, but no result. So the loop's part of a step can be run
again, with some examples replaced by others. What then moves shows whose each row is, and whether
one example changes another's gradient. That needs no rule for any operation.

    origin      one micro-batch, as the loader yielded it
    source      one of its tensors
    constant    an operand that is not followed: noise, a teacher's weight, or data that has been
                through NumPy. A replay takes it as it is. It is not thereby public.
    signature   a hash of a node's operations, without their sizes and values
"""
