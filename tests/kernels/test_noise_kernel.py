"""The device's noise against the CPU's: on a GPU, or else in Triton's interpreter."""

import warnings

import pytest
import torch

from fsdp_dp import kernels
from fsdp_dp.privacy.keys import Key
from fsdp_dp.privacy.noise import gaussian, gaussian_portable, step_noise
from fsdp_dp.privacy.noise.gaussian_cpu import CpuGenerator
from fsdp_dp.privacy.noise.runs import KeyedRun, Run
from tests.support.kernels import ON_GPU, needs_triton, runs_a_kernel
from tests.support.pool import device

KEY = Key.from_seed(5)

pytestmark = needs_triton


LONG = 3_000_001 if ON_GPU else 9001
# Each run's (start, offset, count), and the size of the bucket.
TABLES = {
    "one value": ([(0, 0, 1)], 1),
    "unaligned": ([(1, 0, 16)], 16),
    "long": ([(1000, 0, LONG)], LONG),
    "far": ([(2**39 + 7, 0, 5000)], 5000),
    "neighbours": ([(0, 0, 32), (0, 32, 4096), (4090, 4128, 4100), (512, 8228, 1)], 8229),
    "gaps": ([(5, 4100, 30), (1020, 4131, 8), (0, 9000, 1024)], 10_030),
}


def assert_gives_the_cpus_noise(kind, table, size, dtype=torch.float32):
    runs = [KeyedRun(KEY.derive(str(number)), *run) for number, run in enumerate(table)]
    generator = kind(runs, size, device())
    for counter in (1, 2**63 + 9):
        expected = torch.linspace(1, 2, size + 2, dtype=dtype)
        actual = expected.to(device(), copy=True)
        CpuGenerator(runs, size, expected.device).add_(expected[1:-1], 2.0, counter, 3.0)
        generator.add_(actual[1:-1], 2.0, counter, 3.0)
        torch.testing.assert_close(actual.cpu(), expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", TABLES)
def test_portable_noise(name, dtype, monkeypatch):
    monkeypatch.setattr(gaussian_portable, "_TILES_AT_ONCE", 1000 if ON_GPU else 4)
    assert_gives_the_cpus_noise(gaussian_portable.PortableGenerator, *TABLES[name], dtype)


@runs_a_kernel
@pytest.mark.parametrize("name", TABLES)
def test_kernel_noise(name):
    from fsdp_dp.privacy.noise import gaussian_triton

    assert_gives_the_cpus_noise(gaussian_triton.TritonGenerator, *TABLES[name])


@pytest.fixture
def served(monkeypatch):
    """Try the kernel on this device, as if for the first time."""
    monkeypatch.setattr(kernels, "serves", lambda device: True)
    step_noise._device_generator.cache_clear()
    yield
    step_noise._device_generator.cache_clear()


def assert_a_step_gets_the_cpus_noise():
    key, expected, actual = Key.from_seed(0), torch.ones(50), torch.ones(50, device=device())
    runs = [KeyedRun(key.derive("a"), 3, 5, 40)]
    CpuGenerator(runs, 50, expected.device).add_(expected, 2.0, 7, 4)
    step_noise.Noise(key, 7, 2.0).add_(actual, (Run("a", 3, 5, 40),), 4)
    torch.testing.assert_close(actual.cpu(), expected, atol=5e-5, rtol=0)


@runs_a_kernel
def test_kernel_passes_its_check_and_serves_a_step(served):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The kernel for")
        assert_a_step_gets_the_cpus_noise()
    assert step_noise._device_generator(device(), torch.float32).__name__ == "TritonGenerator"
    assert step_noise._device_generator.cache_info().hits


def test_a_kernel_that_adds_no_noise_gives_way_with_a_warning(served, monkeypatch):
    from fsdp_dp.privacy.noise import gaussian_triton

    def only_divide(_, values, std, counter, divisor):
        values.div_(divisor)

    monkeypatch.setattr(gaussian_triton.TritonGenerator, "add_", only_divide)
    with pytest.warns(UserWarning, match="The kernel for noise"):
        assert_a_step_gets_the_cpus_noise()


@pytest.mark.parametrize("capability", [80, 90])
def test_it_compiles_for_ampere_and_hopper(capability, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from fsdp_dp.privacy.noise import gaussian_triton

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"PAIRS": gaussian.PAIRS, "LANES": gaussian_triton._LANES}
    signature = {"values": "*fp32", "table": "*i64", "row_of_program": "*i32"}
    signature |= {"std": "fp32", "divisor": "fp32", "n0": "i32", "n1": "i32"}
    signature |= dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(gaussian_triton._kernel, signature, constants)
    assert triton.compile(source, GPUTarget("cuda", capability, 32)).asm["cubin"]
