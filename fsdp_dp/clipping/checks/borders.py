"""What the user is told of a model that does not keep the documents of a packed row apart."""

from fsdp_dp.errors import UnsupportedModelError


def crosses_borders(where: str, evidence: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{where} mixes the documents of a packed row: {evidence}, so none has a gradient of its "
        "own. A Hugging Face decoder keeps them apart only if it gets position_ids, no "
        "attention_mask and use_cache=False. Each document's first label must be -100, or the one "
        "before would predict it. Recurrent and convolutional layers, and encoders that attend to "
        "the whole row, carry across the borders: give such a model padded batches"
    )
