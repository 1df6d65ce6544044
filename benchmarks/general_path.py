"""Times one layer on the general path beside the same layer with a rule, on one process.

python -m benchmarks.general_path
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import fsdp_dp
from benchmarks import harness
from benchmarks.contenders import Step

WIDTH, LENGTH, REPEATS = 256, 32, 7

Product = Callable[[Tensor, Tensor], Tensor]
PRODUCTS: dict[str, Product] = {
    "fast": torch.matmul,
    "general": lambda x, weight: torch.tensordot(x, weight, 1),
}


class Model(nn.Module):
    def __init__(self, product: Product) -> None:
        super().__init__()
        self.product, self.weight = product, nn.Parameter(torch.eye(WIDTH))
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(self.product(x, self.weight))


def private_step(product: Product, examples: int, device: torch.device) -> Step:
    model, x = Model(product).to(device), torch.randn(examples, LENGTH, WIDTH, device=device)
    model, optimizer, _ = fsdp_dp.PrivacyEngine(secure_mode=True).make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1e-3),
        data_loader=DataLoader(x, batch_size=examples),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )

    def step() -> None:
        model(x).square().mean().backward()
        optimizer.step()

    return harness.warmed_up(step)


def main() -> None:
    with harness.ranks() as device:
        harness.say(f"{harness.hardware(device)}\n")
        harness.heading("Examples", "General over fast")
        for examples in (2, 8, 32):
            steps = {name: private_step(f, examples, device) for name, f in PRODUCTS.items()}
            _, ratio = harness.in_turn(steps, REPEATS, device)["general"]
            harness.say(examples, f"{ratio:.1f}×")


if __name__ == "__main__":
    main()
