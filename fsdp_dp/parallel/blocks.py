"""Chooses the blocks of a model: the modules whose parameters are gathered and freed together."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

# A lone layer below this size is not worth collectives of its own.
_LARGE_LAYER = 2**20


def find_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost entries of the `ModuleList`s and `Sequential`s in `module`."""
    for child in module.children():
        if _is_block(child, module):
            yield child
        else:
            yield from find_blocks(child)


def block_prefixes(model: nn.Module) -> tuple[str, ...]:
    """Return how the names of each block's parameters start, however the model is sharded."""
    blocks = set(find_blocks(model))
    return tuple(f"{name}." for name, module in model.named_modules() if module in blocks)


def _is_block(module: nn.Module, parent: nn.Module) -> bool:
    if not isinstance(parent, nn.ModuleList | nn.Sequential) or not has_forward(module):
        return False
    if next(module.children(), None) is not None:
        # A stage that only chains blocks, as in a ResNet, is looked into.
        return not (isinstance(module, nn.Sequential) and all(_is_block(m, module) for m in module))
    # Models read the weights of a list's lone layers, or skip some. A Sequential calls each.
    size = sum(parameter.numel() for parameter in module.parameters())
    return isinstance(parent, nn.Sequential) and size >= _LARGE_LAYER


def has_forward(module: nn.Module) -> bool:
    """Tell whether `module` can be called, which is when FSDP2 gathers its parameters."""
    return type(module).forward is not nn.Module.forward


def self_contained(blocks: list[nn.Module], model: nn.Module) -> list[nn.Module]:
    """Return the blocks that share no parameter with the rest of `model`.

    The others stay with the module around them, which keeps tied parameters in one group.
    """
    everywhere = _holders(model)
    paths = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    return [
        block
        for block in dict.fromkeys(blocks)
        if all(n * paths[block] == everywhere[p] for p, n in _holders(block).items())
    ]


def _holders(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
