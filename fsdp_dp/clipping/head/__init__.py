"""A language model's head and its cross entropy, as one operation that makes few logits at a time.

Note [The head]
The loss must be taken inside the model's call: only there is the head's weight gathered, and its
use recorded. So the targets go in as an argument, which `call` takes out again. The head gives the
model a stand-in for its logits, and `deferred` notes what the model does to that. If it only works
on each logit alone, the call returns each token's loss in place of the logits. Any other operation
gets the real logits.

A token's loss has the gradient g · (softmax - target) by its logits, and only the number g comes
from the backward. So `chunks` multiplies the rest by the weight in the forward, and a sweep passes
the head at no cost. The weight's gradient needs the logits again. Given each token's normaliser, a
strip of the vocabulary can be made alone, and gives the same rows of that gradient (`InStrips`).

Counted in products of the logits' size, of which a plain step has three, or two if the head is
frozen:
- a frozen head takes two
- logits that fit in one chunk are kept, which makes three
- gradients that are materialized take four
- ghost norms take five, as norms and sums each make the logits again
"""
