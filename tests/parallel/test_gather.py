import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from fsdp_dp.parallel import gather
from tests.support.pool import device


def gathers_each_shape(grid):
    mesh = init_device_mesh(device().type, grid)
    for shape in [(1,), (5, 3), (4, 2, 3), (0, 2)]:
        values = torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(device())
        placements = [Replicate(), Shard(0)][-len(grid) :]
        sharded = distribute_tensor(values, mesh, placements, src_data_rank=None)
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(DTensor, "redistribute")  # whose collective races on gloo
            assert torch.equal(gather.whole(sharded), values)
        replicated = distribute_tensor(values, mesh, [Replicate()] * len(grid), src_data_rank=None)
        assert torch.equal(gather.whole(replicated), values)


@pytest.mark.parametrize("grid", [(2,), (2, 2)])
def test_every_rank_gets_the_whole_tensor_however_its_rows_divide(pool, grid):
    pool.run(torch.Size(grid).numel(), gathers_each_shape, grid)
