"""Fails when torch changes a private API that the library relies on."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fsdp_dp import recompute_compat, torch_compat
from fsdp_dp.parallel import gather


def test_version_counts_writes_through_views():
    tensor = torch.zeros(3)
    before = torch_compat.version(tensor)
    tensor.sum()
    assert torch_compat.version(tensor) == before
    tensor.detach()[:1].add_(1)
    assert torch_compat.version(tensor) > before


def test_a_process_can_act_as_a_worker(monkeypatch):
    monkeypatch.setattr(torch_compat.worker, "_worker_info", None)
    torch_compat.act_as_worker("data", 3)
    info = torch.utils.data.get_worker_info()
    assert (info.id, info.num_workers, info.dataset) == (0, 3, "data")


def count_in_the_store():
    torch_compat.store_of(None).add("count", 1)
    dist.barrier()
    return torch_compat.store_of(dist.group.WORLD).add("count", 0)


def test_the_ranks_share_a_store(pool):
    assert pool.run(2, count_in_the_store) == [2, 2]


def doubled_shard():
    whole = distribute_tensor(torch.arange(3.0), init_device_mesh("cpu", (2,)), [Shard(0)])
    return gather.whole(torch_compat.sharded_like(whole, 2 * whole.to_local())).tolist()


def test_a_local_tensor_becomes_a_shard(pool):
    assert pool.run(2, doubled_shard) == [[0, 2, 4]] * 2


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


def test_random_operations_are_seen_within_torchs_functions():
    seen = []

    def handle(func, args, kwargs):
        seen.append(func.overloadpacket)
        return func(*args, **kwargs)

    with torch_compat.RandomOperations(handle):
        torch.nn.functional.gumbel_softmax(torch.randn(2, 3) + 1)
    assert seen == [torch.ops.aten.randn, torch.ops.aten.exponential_]


def test_every_batch_norm_is_recognised():
    kinds = [nn.BatchNorm3d(2), nn.SyncBatchNorm(2), nn.InstanceNorm1d(2), nn.LazyBatchNorm2d()]
    assert [torch_compat.is_batch_norm(kind) for kind in kinds] == [True, True, False, True]


class Seen(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.functions = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.functions.append(func)
        return func(*args, **kwargs or {})


def test_a_mode_sees_the_steps_of_a_python_body():
    x = torch.ones(2, 2)
    with Seen() as seen:
        found = torch_compat.python_body(F.normalize)(x)
    assert F.normalize not in seen.functions
    assert torch.Tensor.norm in seen.functions
    torch.testing.assert_close(found, F.normalize(x))
    assert torch_compat.python_body(F.linear) is None


def test_a_mode_sees_packing_and_grouped_products_under_these_names():
    with Seen() as seen:
        nn.utils.rnn.pack_padded_sequence(torch.ones(2, 1), [2])
        F.grouped_mm(torch.ones(4, 4), torch.ones(1, 4, 4), offs=torch.tensor([4]).int())
    assert {torch_compat.PACK, torch_compat.GROUPED_MM} <= set(seen.functions)


def test_a_reentrant_checkpoint_becomes_one_whose_hooks_can_be_left():
    runs = []

    def block(x):
        runs.append(torch_compat.saved_tensors_hooks() is not None)
        with torch_compat.saved_tensors_kept():
            return x.sin()

    x = torch.ones(1, requires_grad=True)
    with recompute_compat.repeatable_checkpoints():
        torch.autograd.grad(checkpoint(block, x, use_reentrant=True), x)
    assert runs == [True]
    assert torch_compat.saved_tensors_hooks() is None


def test_a_selective_checkpoint_allows_two_backwards_only_inside_the_context():
    def two_backwards():
        x = torch.ones(1, 1, requires_grad=True)
        contexts = functools.partial(
            create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
        )
        y = checkpoint(lambda x: x.mm(x).exp(), x, use_reentrant=False, context_fn=contexts)
        return [torch.autograd.grad(y, x, retain_graph=True)[0].item() for _ in range(2)]

    with recompute_compat.repeatable_checkpoints():
        assert two_backwards() == pytest.approx([2 * torch.e] * 2)
    with pytest.raises(RuntimeError, match="backward an extra time"):
        two_backwards()


def test_a_selective_checkpoint_repeats_the_draws_of_a_custom_operation():
    @torch.library.custom_op("fsdp_dp_tests::untagged_noise", mutates_args=())
    def untagged_noise(like: torch.Tensor) -> torch.Tensor:
        return torch.rand_like(like)

    def block(x):
        return x * torch.rand_like(x) * untagged_noise(x.detach())

    x = torch.ones(8, requires_grad=True)
    contexts = functools.partial(create_selective_checkpoint_contexts, [])
    with recompute_compat.repeatable_checkpoints():
        y = checkpoint(block, x, use_reentrant=False, context_fn=contexts)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def test_a_selective_checkpoint_from_outside_the_context_keeps_what_it_saved():
    x = torch.ones(8, requires_grad=True)
    contexts = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.rand_like.default]
    )
    options = {"use_reentrant": False, "context_fn": contexts, "preserve_rng_state": False}
    y = checkpoint(lambda x: x * torch.rand_like(x), x, **options)
    with recompute_compat.repeatable_checkpoints():
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def test_one_backward_serves_all_rows():
    x, calls = torch.ones(2, requires_grad=True), []
    y = 3 * x

    def pull(row):
        calls.append(row)
        return torch.autograd.grad([get_gradient_edge(y)], [x], [row], retain_graph=True)

    torch.testing.assert_close(torch_compat.map_over_rows(pull, torch.eye(2)), [3 * torch.eye(2)])
    assert len(calls) == 1


def test_a_hook_knows_that_a_backward_runs():
    scores, seen = torch.ones(3, requires_grad=True) * 2, []
    scores.register_hook(lambda _: seen.append(torch_compat.in_a_backward()))
    scores.sum().backward()
    assert seen == [True]
    assert not torch_compat.in_a_backward()


def test_a_subclass_can_be_kept_from_hearing_operations():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            return "heard"

    loud = torch.ones(1).as_subclass(Loud)
    with torch_compat.subclasses_unheard():
        assert type(loud.exp()) is torch.Tensor
    assert loud.exp() == "heard"


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.outside = torch_compat.outside_autograd_functions()
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        ctx.backward_id = torch_compat.running_backward()
        return 2 * gradient


def test_a_function_runs_without_its_wrappers():
    x = torch.ones(1, requires_grad=True)
    y = torch_compat.bare_apply(Double)(x)
    with torch.no_grad():
        assert (torch_compat.outside_autograd_functions(), y.grad_fn.outside) == (True, False)
    assert torch_compat.function_of(y.grad_fn) is Double
    assert all(hasattr(y.grad_fn, name) for name in ["apply", *torch_compat.BACKWARD_METHODS])
    y.backward()
    assert x.grad == 2
    assert y.grad_fn.backward_id != torch_compat.running_backward() == -1


def test_a_backward_starts_only_if_it_can_reach_an_end():
    x, other = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    y = Double.apply(x)
    for end in (other, x):
        torch_compat.start_backward_towards([get_gradient_edge(y)], [torch.ones(1)], [end])
        assert hasattr(y.grad_fn, "backward_id") == (end is x)
    assert x.grad is None


def test_the_calls_for_every_layer():
    tensor = torch.zeros(2)
    assert [torch_compat.is_view(t) for t in (tensor, tensor[:1])] == [False, True]
    assert not torch_compat.any_autocast()
    with torch.autocast("cpu"), torch.enable_grad():
        assert torch_compat.any_autocast()
        torch_compat.set_grad_enabled(False)
        assert not torch.is_grad_enabled()
    torch_compat.add_each_([tensor], [torch.ones(2)])
    with torch.inference_mode():
        without_a_version = torch.zeros(1)
    assert tensor.tolist() == [1, 1]
    assert torch_compat.versions([tensor, without_a_version]) == [1, 0]


def test_a_callback_runs_when_the_backward_has_ended():
    first, last, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    last.register_hook(lambda _: torch_compat.after_this_backward(lambda: seen.append(first.grad)))
    (first.mul(2).mul(3) * last).backward()
    assert seen == [6]


def gathered_objects():
    model = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
    model.unshard()
    return list(map(id, torch_compat.gathered_parameters([model]))), [
        id(model.weight),
        id(model.bias),
    ]


def test_fsdp_shows_the_parameters_that_it_has_gathered(pool):
    for found, expected in pool.run(2, gathered_objects):
        assert found == expected


def test_a_node_sees_what_its_backward_was_asked_for():
    a, b = (torch.ones(1, requires_grad=True) for _ in "ab")
    nodes, seen = [get_gradient_edge(leaf).node for leaf in (a, b)], []
    total = a + b

    def look(*_):
        found = [*map(torch_compat.backward_reaches, nodes), torch_compat.backward_keeps_graph()]
        found.append(torch_compat.returns_gradient_of(nodes[0]))
        torch_compat.after_this_backward(lambda: seen.append(found))

    total.grad_fn.register_prehook(look)
    total.backward(inputs=[b], retain_graph=True)
    torch.autograd.grad(total, a, retain_graph=True)
    total.backward()
    assert seen == [[0, 1, 1, 0], [1, 0, 1, 1], [1, 1, 0, 0]]


def test_a_leafs_hooks_are_counted():
    leaf = torch.ones(1, requires_grad=True)
    with leaf.register_hook(print), leaf.register_hook(print):
        assert torch_compat.count_hooks(leaf) == 2
    assert torch_compat.count_hooks(torch.ones(1)) == 0


def test_members_are_children_and_parameters():
    layer = nn.Linear(2, 2, bias=False)
    found = torch_compat.members([nn.Sequential(layer), layer])
    assert list(map(id, found)) == [id(layer), id(layer.weight), id(None)]


def test_a_pre_hook_goes_just_before_another():
    layer, order = nn.Identity(), []
    hooks = [lambda *_, number=number: order.append(number) for number in range(5)]
    for number in (0, 1, 3, 4):
        layer.register_forward_pre_hook(hooks[number])
    torch_compat.register_pre_hook_before(layer, hooks[2], hooks[3])
    layer(0)
    assert order == list(range(5))


def test_both_spectral_norms_are_found():
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2))
    assert torch_compat.is_spectral_norm(layer.parametrizations.weight[0])
    [hook] = torch_compat.forward_pre_hooks(nn.utils.spectral_norm(nn.Linear(2, 2))).values()
    assert hook.name == "weight"


def test_backwards_are_counted_even_if_they_raise():
    before, loss = torch_compat.count_backwards(), torch.ones((), requires_grad=True) * 2
    with pytest.raises(ZeroDivisionError), loss.register_hook(lambda _: 1 / 0):
        loss.backward()
    assert torch_compat.count_backwards() == before + 2


def collectives_counted():
    counts = []
    for _ in range(3):
        counts.append(torch_compat.count_collectives(dist.group.WORLD))
        dist.all_reduce(torch.ones(1))
    return counts


def test_collectives_are_counted_alike_on_all_ranks(pool):
    first, second = pool.run(2, collectives_counted)
    assert first == second == sorted(set(first))


def sharded_again_after_an_error():
    model = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
    x = torch.ones(2, 2, requires_grad=True) * 1
    output = model(x)
    output.grad_fn.register_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        output.sum().backward()
    torch_compat.end_fsdp_pass([model])
    sharded = isinstance(model.bias, DTensor)
    model(torch.ones(2, 2)).sum().backward()
    return sharded, model.bias.grad.to_local().tolist()


def test_fsdp_goes_on_after_a_backward_that_has_raised(pool):
    assert pool.run(2, sharded_again_after_an_error) == [(True, [2.0])] * 2


def root_and_forward_of_fsdp():
    mesh, model = init_device_mesh("cpu", (2,)), nn.Sequential(nn.Linear(2, 2))
    for module in model[0], model:
        fully_shard(module, mesh=mesh)
    seen = []
    model[0].register_forward_hook(lambda *_: seen.append(torch_compat.in_fsdp_forward(model)))
    torch_compat.make_fsdp_root(model)
    with torch.no_grad():
        model[0](torch.ones(2))  # would become the root, and the next call would raise
        model(torch.ones(2))
    return [*seen, torch_compat.in_fsdp_forward(model)]


def test_fsdp_takes_a_root_before_its_forward_and_tells_when_that_runs(pool):
    assert pool.run(2, root_and_forward_of_fsdp) == [[False, True, False]] * 2
