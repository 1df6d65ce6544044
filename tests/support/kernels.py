"""Where Triton's kernels run: on a GPU, or in the interpreter that `test_interpreted` starts."""

import importlib.util
import os

import pytest
import torch

ON_GPU, INTERPRETED = torch.cuda.is_available(), os.environ.get("TRITON_INTERPRET") == "1"

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
runs_a_kernel = pytest.mark.skipif(not (ON_GPU or INTERPRETED), reason="run by test_interpreted")
