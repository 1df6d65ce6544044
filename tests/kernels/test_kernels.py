"""The Triton kernels against the portable path: on a GPU, or else in Triton's interpreter."""

import importlib.util
import warnings

import pytest
import torch
from torch import nn

from fsdp_dp import kernels
from fsdp_dp.clipping.gradients import matmuls_portable, rounding
from tests.support import adversaries, reference
from tests.support.kernels import INTERPRETED, ON_GPU, needs_triton, runs_a_kernel
from tests.support.pool import device
from tests.support.tensor_cores import half_allowance, served, truncating_product
from tests.support.training import private_sums

# The interpreter multiplies bf16 as if its bits were integers.
HALF = [torch.float16, *[torch.bfloat16] * ON_GPU]

pytestmark = needs_triton


@pytest.fixture
def source(monkeypatch):
    """Return the kernels' module, and treat this device as a GPU."""
    monkeypatch.setattr(rounding, "on_gpu", lambda tensor: True)
    return importlib.import_module("fsdp_dp.clipping.gradients.matmuls_triton")


@pytest.fixture
def truncating(monkeypatch):
    """Make the interpreter's products truncate, as a GPU's do."""
    from triton.runtime import interpreter

    def dot(self, first, second, total, *_):
        given = (torch.from_numpy(handle.data.copy()) for handle in (first, second, total))
        return interpreter.TensorHandle(truncating_product(*given).numpy(), total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


def factors(shape, dtype, transposed=False):
    torch.manual_seed(0)
    examples, rows, p, d = shape
    left = torch.randn(examples, p, rows).mT if transposed else torch.randn(examples, rows, p)
    return left.to(device(), dtype), torch.randn(examples, rows, d).to(device(), dtype)


@runs_a_kernel
@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize(
    ("shape", "transposed"), [((1, 1, 1), False), ((2, 131, 45), True), ((2, 33, 301), False)]
)
def test_kernel_grams(source, shape, transposed, dtype):
    rows, _ = factors((*shape, 1), dtype, transposed)
    exact = rows.double() @ rows.double().mT
    for variant in source.gram_variants(rows):
        torch.testing.assert_close(variant(rows).double(), exact, rtol=1e-5, atol=1e-4)


@runs_a_kernel
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("rows", [1, 64, 131])
def test_kernel_norms(source, rows, shared):
    both = factors((2, rows, 45, 7), torch.float32)
    grams = [f @ f.mT for f in both]
    directions = torch.stack([f[:, None, :, 0] for f in both]) if shared else None
    for bound in torch.eye(6).add(0.01).tolist():  # each coefficient dominates once
        given = *grams, rounding.ErrorBound(*bound), directions
        expected = matmuls_portable.norm_terms(*given).sum(2)
        torch.testing.assert_close(source.norm_terms(*given).sum(2), expected, rtol=1e-5, atol=0)


@runs_a_kernel
def test_kernel_norms_show_an_example_that_is_not_finite(source):
    left, right = factors((3, 70, 8, 8), torch.float16)
    left[0, 69, 7], right[2, 0, 0] = torch.inf, torch.nan
    grams = map(source.gram_variants(left)[0], (left, right))
    found = source.norm_terms(*grams, rounding.error_bound(left, right)).sum(2)
    assert found[1].isfinite().tolist() == [False, True, False]


@runs_a_kernel
@pytest.mark.skipif(not INTERPRETED, reason="stands in for a GPU")
@pytest.mark.parametrize("period", [None, 128])
def test_kernel_norms_keep_the_bound_where_products_truncate(source, truncating, period):
    both = adversaries.lost_features(2048, gap=0.04, small=0.99 * 2**-12, period=period)
    left, right = (factor.half() for factor in both)
    exact = (left.double().mT @ right.double()).norm()
    for variant in source.gram_variants(right)[:2]:
        terms = source.norm_terms(variant(left), variant(right), rounding.error_bound(left, right))
        assert 1.001 * terms[0].sum().sqrt() < exact
        assert exact <= 1.001 * rounding.judged(terms.sum(2), 0.0)[0]


@runs_a_kernel
@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize(
    ("shape", "shards"), [((1, 1, 1, 1), 1), ((3, 135, 138, 7), 3), ((2, 5, 600, 66), 2)]
)
def test_kernel_sums(source, shape, shards, dtype):
    left, right = factors(shape, dtype, transposed=shards == 3)
    weights = torch.rand(shape[0], device=device())
    exact = 1 + torch.einsum("b,btp,btd->pd", weights.double(), left.double(), right.double())
    for variant in source.add_weighted_variants(None, left, right, weights):
        buffer = torch.ones(shards, shape[2] * shape[3] // shards + 2, device=device())
        out = buffer[:, 1:-1].view(shards, -1, shape[3])
        variant(out, left, right, weights)
        torch.testing.assert_close(out.flatten(0, 1).double(), exact, rtol=0, atol=1e-4)
        assert (buffer[:, [0, -1]] == 1).all()


@runs_a_kernel
def test_kernel_sums_skip_an_example_of_weight_zero(source):
    left, right = factors((2, 140, 8, 8), torch.float16)
    left[0, 139, 7], right[0, 0, 0] = torch.inf, torch.nan
    weights = torch.tensor([0.0, 1.0], device=device())
    for variant in source.add_weighted_variants(None, left, right, weights):
        out = torch.zeros(1, 8, 8, device=device())
        variant(out, left, right, weights)
        torch.testing.assert_close(out[0], left[1].float().T @ right[1].float(), atol=1e-4, rtol=0)


def half_step():
    torch.manual_seed(0)
    model, x = nn.Linear(160, 144, bias=False), torch.randn(2, 32, 160)
    private = {"precision": {"dtype": "fp16", "initial_loss_scale": 1.0}}
    return private_sums(model, x, torch.randint(144, (2, 32)), 0.5, private=private)[-1]


@runs_a_kernel
def test_kernel_checks_pass_and_the_step_is_the_portable_one(monkeypatch):
    chosen = []

    def last(library, variants, *_):
        chosen.append(library.__name__)
        return variants[-1]

    monkeypatch.setattr(kernels, "fastest", last)
    with served(device()), warnings.catch_warnings():
        warnings.filterwarnings("error", "The kernel for")
        actual = half_step()
    assert chosen == ["gram", "gram", "norm_terms", "add_weighted"]
    with half_allowance():
        reference.assert_matches(actual, half_step(), 1e-5)


def test_small_results_are_split_until_they_fill_a_gpu(source):
    left = torch.empty(8, 128, 768, dtype=torch.bfloat16)
    assert 36 * source._sum_splits(left, left, source.SUM_TILES[-1]) >= 132
    assert 8 * 10 * source._gram_splits(left, source.GRAM_TILES[0], True) >= 132


@pytest.mark.parametrize("width", [768, 50257, 262144])
@pytest.mark.parametrize("examples", [1, 1000])
def test_no_split_has_more_parts_than_the_bound_counts_on(source, examples, width):
    rows = torch.empty(examples, 8, width, dtype=torch.bfloat16, device="meta")
    parts = -(-width // rounding.part_length(rows))
    for variant in source.gram_variants(rows):
        splits = source._gram_splits(rows, **variant.keywords)
        assert -(-parts // splits) <= rounding.SPAN
        assert splits <= max(rounding.MOST_SPLITS, -(-parts // rounding.SPAN))


def compile_for(capability, kernel, types, options):
    """Compile as for contiguous factors whose sizes are multiples of 16."""
    import triton
    from triton.backends.compiler import GPUTarget

    constants = {name: value for name, value in options.items() if name.isupper()}
    constants |= {name: 1 for name in kernel.arg_names if name.endswith("_2")}
    signature = {
        n: "constexpr" if n in constants else types.get(n, "i32") for n in kernel.arg_names
    }
    aligned = {
        (number,): [["tt.divisibility", 16]]
        for number, (name, kind) in enumerate(signature.items())
        if kind not in ("constexpr", "fp32") and name not in kernel.do_not_specialize
    }
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    launch = {name: value for name, value in options.items() if name.islower()}
    return triton.compile(source, GPUTarget("cuda", capability, 32), launch)


def configurations(source, half):
    """Return each kernel's configurations: (kernel, the arguments' types, options)."""
    dtype = {"*bf16": torch.bfloat16, "*fp16": torch.float16}[half]

    def grams(tiles, dtype, pointer):
        part = {"PART": rounding.part_length(torch.empty(0, dtype=dtype))}
        types = {"out": "*fp32", "rows": pointer}
        return [(source._gram_kernel, types, tile.options | part) for tile in tiles]

    terms = dict.fromkeys(["out", "first", "second", "u", "v"], "*fp32")
    terms |= dict.fromkeys(rounding.ErrorBound._fields, "fp32")
    sums = {"out": "*fp32", "left": half, "right": half, "weights": "*fp32"}
    return [
        grams(source.GRAM_TILES, dtype, half),
        [
            (source._terms_kernel, terms, {"TILE": source.TERMS_TILE, "SHARED": shared})
            for shared in (True, False)
        ],
        [
            (source._sum_kernel, sums, tile.options | {"ADD": add})
            for tile in source.SUM_TILES
            for add in (True, False)
        ],
    ]


def assert_compiles(capability, kernel, types, options):
    compiled = compile_for(capability, kernel, types, options)
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= 99 * 2**10  # all that the smaller Ampere cards have
    in_half = not {"*bf16", "*fp16"}.isdisjoint(types.values())
    assert ("mma" in compiled.asm["ptx"]) == in_half  # and so no TF32
    if "DEPTH" in options:
        assert "cp.async" in compiled.asm["ptx"]  # vector loads, ahead of their use
        # The compiler has not folded the additions of the parts into the tensor cores' own.
        assert (
            "arith.addf" in compiled.asm["ttgir"].partition("scf.for")[2].partition("scf.yield")[0]
        )


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
def test_each_compiles_for_hopper(source, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for cases in configurations(source, "*bf16"):
        assert_compiles(90, *cases[0])


@pytest.mark.slow
@pytest.mark.parametrize("half", ["*bf16", "*fp16"])
@pytest.mark.parametrize("capability", [80, 90])
def test_every_configuration_compiles(source, capability, half, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for cases in configurations(source, half):
        for case in cases:
            assert_compiles(capability, *case)
