"""What the user is told of a loop that is refused. The lines of their code follow each."""

INPUT_MIXES = (
    "the loop mixes examples before the model: replacing one record changed the rows of others, so "
    "it would move the sum by many times max_grad_norm. Mixup, cutmix, statistics of the batch and "
    "batch norm in training mode do that. Make each row from its own record alone, with constants "
    "that are public."
)
LOSS_MIXES = (
    "the loss mixes examples: replacing one record changed the gradients of others, so it would "
    "move the sum by many times max_grad_norm. Look for a division by the whole batch's labels "
    "that count or class weights, a function of the batch's loss such as its root, in-batch "
    "negatives, top-k, and targets that are mixed or come from batch norm. Compute one loss for "
    "each example from it alone, as in (losses * mask).sum(1) / mask.sum(1), and take their mean "
    "last. The private criterion, fsdp_dp.language_model_loss and fsdp_dp.classification_loss do."
)
LOSS_CROSSES_BORDERS = (
    "the loss mixes the documents of a packed row: replacing one changed the gradients of others, "
    "so it would move the sum by many times max_grad_norm. A mean over the row's tokens does that, "
    "and a shift of the labels unless each document's first label is -100. Compute one loss for "
    "each document from it alone, and take their mean last. The model's own loss, the private "
    "criterion, fsdp_dp.language_model_loss and fsdp_dp.classification_loss do."
)
_HOW_TO_PACK = (
    "Keep one document in each record of the data set, with at least one token, and let the "
    "collate function pack each batch into a single row, as DataCollatorWithFlattening does."
)
PACKED_ROWS = (
    "the model's rows each hold parts of several records, so one record would shift the contents "
    f"of all, and move the sum by many times max_grad_norm. {_HOW_TO_PACK}"
)
PACKED_EARLY = (
    "position_ids show {documents} documents in the batch, where the number of records drawn is "
    "{records}. A data set that is packed before the draw gets a guarantee for each pack, and none "
    f"for a document, as one more would shift all packs. {_HOW_TO_PACK} If each row holds one "
    "person's own documents, say so with user_ids."
)
PACKED_OUT_OF_ORDER = (
    "the loader's collate_fn reorders the documents that it packs, so the engine cannot tell whose "
    "they are; with user_ids, keep their order."
)
PACKED_IN_FP16 = (
    "the model computes a packed row in fp16, where one document's overflow turns the gradients of "
    "all the others into NaN; use bf16, or padded batches."
)
SPREAD_NAN = (
    "several documents of a packed row have gradients that are not finite. Attention spreads one "
    "document's NaN over the row, so that record would have removed the others from the sum. Find "
    "the NaN, or use padded batches, in which it drops only its own example."
)
OTHER_RECORDS = (
    "the step depends on other records than each example's own: on an earlier batch, on other "
    "ranks', or on a statistic that the collate function took. Queues of negatives, all_gather, "
    "running averages and a mean over the private loader do that. Use constants from public data."
)
CALLS_DIFFER = (
    "one loss depends on calls of the model whose rows belong to different examples, which would "
    "be clipped in pairs; give each call the same examples in the same order, concatenate the "
    "inputs for one call, or call backward once for each batch."
)
WRONG_REDUCTION = (
    "the loss is not a {reduction} over the model's rows, which loss_reduction={reduction!r} "
    "states. Each example's gradient then depends on how many records were drawn, and one record "
    "moves the sum by up to twice max_grad_norm. Take the {reduction} with no factor that depends "
    "on the batch's size, or pass the loss_reduction that fits."
)
NOT_FOLLOWED = (
    "The engine could not follow the loss from the model's output, so it has not checked that each "
    "example's loss is its own, and the privacy record says so. A compiled or scripted loss does "
    "that, and an autograd function that computes outside of torch. Compute the loss with eager "
    "torch operations, or test the step with fsdp_dp.verify."
)
_PADDING = "so the batch's longest record would change the gradients of all the others"
MODEL_SEES_PADDING = (
    f"a record's output depends on how far it is padded, {_PADDING}. Pad on the right and leave "
    "the padding out of attention and pooling with a mask, or pad every record to one fixed length."
)
LOSS_SEES_PADDING = (
    f"a record's loss depends on how far it is padded, {_PADDING}. Pad on the right, leave the "
    "padding out of the loss, and divide each example's loss by the count of its own labels, or "
    "pad every record to one fixed length."
)
RAN_UNPADDED = (
    "The engine ran the model on a short record, padded and not, to see whether it depends on the "
    "padding. Pad every record to one fixed length, or let the model take the shortest alone."
)
