"""Failed backwards where autograd has its own thread, and the ranks have no group for the CPU."""

import pytest
import torch

from tests.clipping.test_recovery import SPLIT, train


@pytest.mark.parametrize("place", ["loss", "model"])
def test_shards_that_retry_get_the_updates_of_a_run_with_no_failure(pretend, place):
    clean, retried = (
        pretend.run(2, train, "fsdp", "per_layer", place, "retry", step, **SPLIT)[0]
        for step in (-1, 2)
    )
    torch.testing.assert_close(retried[0], clean[0], atol=0, rtol=0)
    assert retried[1] == clean[1]
