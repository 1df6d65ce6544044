"""Runs the kernels' tests in Triton's interpreter, where there is no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.kernels import INTERPRETED, ON_GPU


@pytest.mark.skipif(ON_GPU or INTERPRETED, reason="the kernels run in this process")
@pytest.mark.parametrize("name", ["test_kernels.py", "test_noise_kernel.py"])
@pytest.mark.slow
def test_interpreted(name):
    """Triton reads the variable when it is imported, so this takes a process of its own."""
    pytest.importorskip("triton", "3.7", "3.6's interpreter cannot loop under NumPy 2.4")
    tests = Path(__file__).with_name(name)
    command = [sys.executable, "-m", "pytest", "-q", "-k", "test_kernel_", tests]
    settings = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout[-5000:]
    assert "skipped" not in done.stdout
