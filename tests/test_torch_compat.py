"""Fails when torch changes a private API that the library relies on."""

import torch
from torch import nn

from fsdp_dp import torch_compat


def test_version_counts_writes_through_views():
    tensor = torch.zeros(3)
    before = torch_compat.version(tensor)
    tensor.sum()
    assert torch_compat.version(tensor) == before
    tensor.detach()[:1].add_(1)
    assert torch_compat.version(tensor) > before


def test_the_tables_are_live():
    module = nn.BatchNorm1d(2)
    parameters, buffers = torch_compat.own_parameters(module), torch_compat.own_buffers(module)
    module.weight, module.running_mean = nn.Parameter(torch.ones(2)), torch.ones(2)
    assert parameters["weight"] is module.weight
    assert buffers["running_mean"] is module.running_mean


def test_no_mode_sees_unwatched_operations():
    with torch.device("meta"):  # a TorchFunctionMode
        with torch_compat.unwatched():
            assert not torch.zeros(1).is_meta
        assert torch.zeros(1).is_meta


def test_every_batch_norm_is_recognised():
    kinds = [nn.BatchNorm3d(2), nn.SyncBatchNorm(2), nn.InstanceNorm1d(2), nn.LazyBatchNorm2d()]
    assert [torch_compat.is_batch_norm(kind) for kind in kinds] == [True, True, False, True]
