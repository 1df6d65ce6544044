"""Runs what `torch.compile` has wrapped inside a private model compiled, and exactly.

Note [Compiled blocks]
A *region* is one result of `torch.compile`: a block or a function. While the interceptor is active,
Dynamo gives the region's graphs to our back end, which passes them on to the user's. In between, it
finds the *sites* at which a graph uses a trainable parameter, detaches the parameters, and adds an
input for each site's output and for its input. These *blanks* hold no values. The backward returns
as their gradients what a tap would see, and one autograd node hands all that to the listener.

The interceptor sees nothing of a compiled graph. So each graph is first run operation by operation
under it, once for each block. That gives the sites their formulas, from the same rules as ever, and
shows whether there was anything else to see, such as rows that the data picks. If so, the region
runs eagerly from then on. It also does in its first two steps, and in the replays of the checks.

A checkpoint's recomputation must save what its forward saved. So what is learnt in one step changes
how a region runs only from the next.
"""
