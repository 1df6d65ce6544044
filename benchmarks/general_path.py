"""Times one layer on the general path beside the same layer with a rule, on one process.

python -m benchmarks.general_path
"""

import statistics
import time
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import fsdp_dp

WIDTH, LENGTH, REPEATS = 256, 32, 7


class Model(nn.Module):
    def __init__(self, product: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.product, self.weight = product, nn.Parameter(torch.eye(WIDTH))
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(self.product(x, self.weight))


def stepper(product: Callable[[Tensor, Tensor], Tensor], examples: int) -> Callable[[], float]:
    model, x = Model(product), torch.randn(examples, LENGTH, WIDTH)
    model, optimizer, _ = fsdp_dp.PrivacyEngine(secure_mode=True).make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1e-3),
        data_loader=DataLoader(x, batch_size=examples),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )

    def step() -> float:
        start = time.perf_counter()
        model(x).square().mean().backward()
        optimizer.step()
        return time.perf_counter() - start

    return step


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print("| Examples | General over fast |\n|---|---|")
    for examples in (2, 8, 32):
        products = (torch.matmul, lambda x, weight: torch.tensordot(x, weight, 1))
        steps = [stepper(product, examples) for product in products]
        times = [[step() for step in steps] for _ in range(2 + REPEATS)][2:]
        fast, general = map(statistics.median, zip(*times, strict=True))
        print(f"| {examples} | {general / fast:.1f}× |")


if __name__ == "__main__":
    main()
