"""Measures the host's work on layers too small to take time, which is what holds a GPU back.

torchrun --standalone --nproc-per-node 1 -m benchmarks.overhead
"""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import fsdp_dp
from benchmarks import contenders, harness
from benchmarks.contenders import Setting, Step
from benchmarks.harness import say
from benchmarks.workloads import WORKLOADS

WIDTH, COUNT, REPEATS = 16, 200, 51


class Chain(nn.Module):
    def __init__(self, layers: int, operations: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))
        self.operations = operations

    def forward(self, x: Tensor) -> Tensor:
        x = self.layers(x)
        for _ in range(self.operations):
            x = x.tanh()
        return x


def stepper(model: nn.Module, device: torch.device, noise: float | None) -> Step:
    """Return a step that is private unless `noise` is None."""
    x = torch.randn(2, 4, WIDTH, device=device)
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.0)
    for parameter in model.parameters():
        nn.init.eye_(parameter)  # so that nothing vanishes in a long chain
    if noise is not None:
        model, optimizer, _ = fsdp_dp.PrivacyEngine(secure_mode=True).make_private(
            module=model,
            optimizer=optimizer,
            data_loader=DataLoader(x, batch_size=len(x)),
            noise_multiplier=noise,
            max_grad_norm=1.0,
        )

    def step() -> None:
        model(x).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return harness.warmed_up(step)


def main() -> None:
    with harness.ranks() as device:
        say(f"{harness.hardware(device)}\n")
        harness.heading("One more, in µs a step", "Non-private", "Clipped", "Clipped and noised")
        for what, more in (("Operation", (1, COUNT)), ("Linear layer", (1 + COUNT, 0))):
            steps = {
                f"{noise} {size}": stepper(Chain(*size), device, noise)
                for noise in (None, 0.0, 1.0)
                for size in ((1, 0), more)
            }
            times = [seconds for seconds, _ in harness.in_turn(steps, REPEATS, device).values()]
            say(what, *(f"{(times[i + 1] - times[i]) / COUNT * 1e6:.0f}" for i in (0, 2, 4)))
        workload = WORKLOADS["llama"].changed("micro", layers=16, examples=2, length=4)
        setting = Setting(workload, "fsdp", device)
        builders = {"non-private": contenders.non_private, "fsdp_dp": contenders.ours}
        steps = {name: harness.warmed_up(build(setting)) for name, build in builders.items()}
        (seconds, _), (_, ratio) = harness.in_turn(steps, REPEATS, device).values()
        say(f"\nA Llama of 16 blocks of width 32: {ratio:.2f}× of {1000 * seconds:.0f} ms")


if __name__ == "__main__":
    main()
