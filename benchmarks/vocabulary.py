"""Time and peak memory at a real vocabulary, with `ChunkedLoss` and without privacy.

python -m benchmarks.vocabulary --head tied
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

import fsdp_dp
from benchmarks import harness, memory
from benchmarks.workloads import Workload

HEADS = ("trained", "tied", "frozen")
_BRIEF = 8  # tokens of each example, in the steps that only prepare

Step = Callable[..., None]  # takes the length to which the examples are cut


def build(
    workload: Workload, options: Any, device: torch.device
) -> tuple[Any, Any, DataLoader[Any]]:
    model: Any = workload.model(device)
    if options.head == "tied":
        model.lm_head.weight = model.get_input_embeddings().weight
    elif options.head == "frozen":
        model.lm_head.requires_grad_(False)
        model.get_input_embeddings().requires_grad_(False)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=options.fused)
    return model, optimizer, DataLoader(workload.data(16 * workload.examples), workload.examples)


def non_private(workload: Workload, options: Any, device: torch.device) -> Step:
    model, optimizer, loader = build(workload, options, device)

    def loss(ids: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model(ids).logits.float().flatten(0, 1), targets.flatten())

    return _step(loss, optimizer, loader, device, options.bf16)


def private(workload: Workload, options: Any, device: torch.device, chunked: bool) -> Step:
    model, optimizer, loader = build(workload, options, device)
    model, optimizer, loader = fsdp_dp.PrivacyEngine(secure_mode=True).make_private(
        module=model,
        optimizer=optimizer,
        data_loader=loader,
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=False,  # so that every step has the same size
    )
    chunked_loss = fsdp_dp.ChunkedLoss(model, shift=False)

    def loss(ids: Tensor, targets: Tensor) -> Tensor:
        if chunked:
            return chunked_loss(targets, ids).mean()
        return fsdp_dp.classification_loss(model(ids).logits, targets).mean()

    return _step(loss, optimizer, loader, device, options.bf16)


def _step(
    loss_of: Callable[[Tensor, Tensor], Tensor],
    optimizer: Any,
    loader: DataLoader[Any],
    device: torch.device,
    bf16: bool,
) -> Step:
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def step(length: int) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            loss = loss_of(*(tensor[:, :length].to(device) for tensor in next(batches)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head", choices=HEADS, default="trained")
    parser.add_argument("--vocabulary", type=int, default=128_000)
    parser.add_argument("--examples", type=int, default=2)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=1, help="timed steps of each contender")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--fused", action="store_true", help="of AdamW, which then copies nothing")
    parser.add_argument("--whole", action="store_true", help="also a private step on whole logits")
    options = parser.parse_args()
    sizes = {name: getattr(options, name) for name in ("vocabulary", "examples", "length")}
    workload = Workload(title="Llama", **sizes)
    with harness.ranks() as device:
        given = workload, options, device
        steps = {"Non-private": non_private(*given), "`ChunkedLoss`": private(*given, True)}
        if options.whole:
            steps["Private, whole logits"] = private(*given, False)
        # Steps 1, 2 and 4 are checked. So the third gives the time, and the fourth the peak.
        for step, _ in itertools.product(steps.values(), range(2)):
            step(_BRIEF)
        full = {name: functools.partial(step, options.length) for name, step in steps.items()}
        times = harness.in_turn(full, 1, device)
        peaks = [memory.peak_of_run(step, 1) for step in full.values()]
        if options.repeats > 1:
            times = harness.in_turn(full, options.repeats, device)
        harness.say(f"{harness.hardware(device)}, {options.head} head, {sizes}")
        harness.heading("Step", "Peak", "Ratio", "Time", "Ratio")
        for peak, (name, (seconds, ratio)) in zip(peaks, times.items(), strict=True):
            size = f"{peak / 2**20:.0f} MiB", f"{peak / peaks[0]:.2f}×"
            harness.say(name, *size, f"{seconds:.2f} s", f"{ratio:.2f}×")


if __name__ == "__main__":
    main()
