"""Rows that the data starts to move only after the steps that are probed."""

import pytest
import torch

from tests.support import reference, zoo
from tests.support.pool import device
from tests.support.training import classify, privatise, wrap
from tests.support.zoo import N


@pytest.mark.parametrize(
    "case",
    [
        "only_positive_rows",
        "sorted_examples",
        "sorted_by_a_list",
        "sorted_before_the_first_layer",
        "experts_in_a_list",
        "experts_on_sorted_time_major_rows",
        "packed_lstm",
        "sorted_and_put_back_one_by_one",
        "unpadded_rows_split_by_their_counts",
        "a_computed_table",
        "a_head_picked_in_python",
    ],
)
@pytest.mark.filterwarnings("ignore:No fast rule")
def test_rows_that_stay_in_place_at_first(case):
    plain = zoo.build(case)
    model = wrap(zoo.build(case), "single")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    model, optimizer, criterion, _ = privatise(model, optimizer=optimizer, max_grad_norm=0.1)
    x, y = torch.randn(N, N, N), torch.randint(N, (N, N))
    still = x.clone()
    still[..., 0] = 9  # every row is kept, and every sort ties
    still[..., 1] = -9
    still[:, 0, 2] = (2 * torch.arange(N) + 0.5) / 3  # each picks from its own rows of a table
    x[..., 0] = x[..., 0].abs()
    x[-1, :, 0] = -1  # thirty rows are left, which six examples would divide
    for batch in (still, still, still, x, x.flip(0)):
        classify(model, batch.to(device()), y.to(device()), criterion).backward()
        optimizer.step()
        expected = reference.clipped_sum(
            reference.example_gradients(plain, classify, batch, y), 0.1
        )
        update = {name: 4 * p.grad.cpu() for name, p in model.named_parameters()}
        reference.assert_matches(update, expected, 1e-5)
