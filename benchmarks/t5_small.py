"""Fine-tunes pretrained T5-small, which overflows in fp16, privately in bf16.

python -m benchmarks.t5_small
"""

import argparse
import random
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoTokenizer, T5ForConditionalGeneration

import fsdp_dp

NAME, HELD_OUT, DELTA = "google-t5/t5-small", 64, 1e-5
WARDS = {"chest": "heart", "head": "brain", "knee": "bone", "skin": "skin"}


class ColumnMajor(TorchDispatchMode):
    """Lays out bf16 products as CPUs without bf16 units run them, twenty times as fast."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.mm.default and args[0].is_cpu and args[0].dtype == torch.bfloat16:
            args = (args[0].contiguous(), args[1].T.contiguous().T)
        return func(*args, **(kwargs or {}))


def examples(count: int) -> TensorDataset:
    """Return made-up notes, each with the ward that it should be sent to."""
    draw, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(NAME)
    places = draw.choices(list(WARDS), k=count)
    notes = [f"age {draw.randint(18, 90)}, {place} pain" for place in places]
    source = tokenizer(notes, padding=True, return_tensors="pt")
    target = tokenizer([f"{WARDS[place]} unit" for place in places], return_tensors="pt")
    return TensorDataset(source.input_ids, source.attention_mask, target.input_ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--precision", default="bf16")
    options = parser.parse_args()

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    data, engine = examples(4096 + HELD_OUT), fsdp_dp.PrivacyEngine(secure_mode=True)
    model = T5ForConditionalGeneration.from_pretrained(NAME, use_cache=False).to(device)
    model, optimizer, criterion, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-3),
        criterion=nn.CrossEntropyLoss(),
        data_loader=DataLoader(TensorDataset(*data[HELD_OUT:]), batch_size=32),
        max_physical_batch_size=64,
        target_epsilon=8.0,
        target_delta=DELTA,
        steps=options.steps,
        max_grad_norm=1.0,
        precision=options.precision,
    )

    def loss(*batch: Tensor) -> Tensor:
        ids, mask, labels = (tensor.to(device) for tensor in batch)
        shifted = model.prepare_decoder_input_ids_from_labels(labels)
        logits = model(input_ids=ids, attention_mask=mask, decoder_input_ids=shifted).logits
        return criterion(logits.flatten(0, 1), labels.flatten())

    def report(step: int) -> None:
        model.eval()
        with torch.no_grad():
            print(f"step {step}: held-out loss {loss(*data[:HELD_OUT]):.3f}", flush=True)
        model.train()

    report(0)
    for step, batch in zip(range(1, options.steps + 1), loader, strict=False):
        with ColumnMajor():
            loss(*batch).backward()
        optimizer.step()
        if step % 5 == 0:
            report(step)
    print(f"epsilon {engine.get_epsilon(DELTA):.2f}, dropped {optimizer.dropped_fraction:.0%}")


if __name__ == "__main__":
    main()
