"""Estimates, from shapes alone, a step of large Llamas under FSDP2 in bf16. Nothing is measured.

python -m benchmarks.estimate
"""

from dataclasses import dataclass

LENGTH, VOCABULARY, GPUS = 2048, 128_256, 64
TILE, GB = 128, 1e9


@dataclass(frozen=True)
class Llama:
    name: str
    layers: int
    width: int
    mlp: int
    kv: int = 1024

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """Of one block."""
        return 2 * [(self.width, self.width), (self.kv, self.width)] + 3 * [(self.mlp, self.width)]

    @property
    def block(self) -> int:
        return sum(p * d for p, d in self.matrices)

    @property
    def table(self) -> int:
        return VOCABULARY * self.width

    @property
    def parameters(self) -> int:
        return self.layers * self.block + 2 * self.table


def is_formed(p: int, d: int) -> bool:
    return 2 * p * d <= LENGTH * (p + d)  # gradients are fp32, and factors bf16


def arithmetic(model: Llama) -> dict[str, float]:
    """Return the operations of each kind of private step over those of the non-private one."""
    matrices = [*model.layers * model.matrices, (VOCABULARY, model.width)]
    product = sum(2 * p * d for p, d in matrices)  # for one token, as are the following
    formed = sum(2 * p * d for p, d in matrices if is_formed(p, d))
    grams = sum((LENGTH + TILE) * (p + d) for p, d in matrices if not is_formed(p, d))
    attention = 2 * model.layers * LENGTH * model.width
    backward = product + 2.5 * attention  # to the inputs
    plain = (product + attention) + backward + product
    recomputed = product - 2 * model.table + attention
    head = 2 * model.table + (LENGTH + TILE) * (VOCABULARY + model.width)  # which it leaves out
    second_pass = recomputed + backward + formed + grams - head
    return {
        "one pass": (plain + grams) / plain,
        "checkpointed": (plain + recomputed + grams) / (plain + recomputed),
        "two passes": (plain + recomputed + grams + second_pass) / (plain + recomputed),
    }


def main() -> None:
    models = Llama("8B", 32, 4096, 14336), Llama("70B", 80, 8192, 28672)
    print("| Model | Plain | Checkpointed, one pass | Two passes | GB sent | In two passes |")
    print("|---" * 6 + "|")
    for model in models:
        # Two gathers of bf16, or three, and one reduction of fp32.
        sent = (f"{size * model.parameters * (GPUS - 1) / GPUS / GB:.0f} |" for size in (8, 10))
        print(f"| {model.name} |", *(f"{r:.2f}× |" for r in arithmetic(model).values()), *sent)


if __name__ == "__main__":
    main()
