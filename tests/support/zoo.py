"""Layers and expressions that map (N, N, N) to (N, N, N), where a wrong axis raises nothing.

Their functions have names, so that the models can be sent to other ranks.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, rnn
from torch.utils.checkpoint import checkpoint

from tests.support.models import Composed, shaken

N = 6
CASES = {}
GENERAL = {}  # whether each takes the general path; None where the batch size decides
MASK = torch.ones(N, N).tril()
OFFSETS = torch.arange(N * N) % (2 * N)


def case(general=False, **builders):
    """Register a function of (model, x), with the parts that these functions build for it."""

    def register(function):
        name = function.__name__
        CASES[name] = lambda: Composed(function, **{k: build() for k, build in builders.items()})
        GENERAL[name] = general
        return function

    return register


def build(*names):
    torch.manual_seed(0)
    return shaken(nn.Sequential(*(CASES[name]() for name in names)))


def linear():
    return nn.Linear(N, N)


def square():
    return torch.randn(N, N) / 2


def vector():
    return torch.randn(N)


def mlp():
    return nn.Sequential(nn.Linear(N, 40), nn.Tanh(), nn.Linear(40, N))


def ids_of(x):
    return x.detach().argsort(2)[..., 0]


def padding_of(x):
    return torch.arange(N, device=x.device) > 2 + ids_of(x)[:, :1]


@case(attend=lambda: nn.MultiheadAttention(N, 2, batch_first=True))
def self_attention(m, x):
    return m.attend(x, x, x, key_padding_mask=padding_of(x))[0]


@case(attend=lambda: nn.MultiheadAttention(N, 2, add_bias_kv=True), a=linear)
def time_major_cross_attention(m, x):
    x = x.transpose(0, 1)
    memory = m.a(x[:4])
    return m.attend(x, memory, memory, need_weights=False)[0].transpose(0, 1)


@case(attend=lambda: nn.MultiheadAttention(N, 3, kdim=2, vdim=3, batch_first=True))
def attention_with_three_widths(m, x):
    return m.attend(x, x[..., :2], x[..., 3:])[0]


@case(layer=lambda: nn.TransformerEncoderLayer(N, 2, 40, 0.0, "gelu", batch_first=True))
def encoder_layer(m, x):
    return m.layer(x, src_key_padding_mask=padding_of(x))


@case(layer=lambda: nn.TransformerEncoderLayer(N, 2, 40, 0.0, "gelu", norm_first=True))
def time_major_encoder_layer(m, x):
    return m.layer(x.transpose(0, 1), src_mask=MASK.to(x.device) == 0).transpose(0, 1)


@case(rnn=lambda: nn.LSTM(N, 5, 2, batch_first=True, bidirectional=True, proj_size=3))
def lstm(m, x):
    output, (h, c) = m.rnn(x)
    return output + h.sum((0, 2))[:, None, None] * c[1, :, :1, None]


@case(rnn=lambda: nn.GRU(N, N, 2), start=lambda: torch.randn(2, 1, N))
def time_major_gru_with_a_learnt_start(m, x):
    return m.rnn(x.transpose(0, 1), m.start.expand(-1, len(x), -1).contiguous())[0].transpose(0, 1)


@case(rnn=lambda: nn.RNN(N, N, bias=False, batch_first=True))
def plain_rnn(m, x):
    return m.rnn(x)[0]


@case(a=linear, rnn=lambda: nn.LSTM(N, 3, bidirectional=True))
def packed_lstm(m, x):
    lengths = ids_of(x)[:, 0].cpu() + 1
    packed = rnn.pack_padded_sequence(m.a(x), lengths, batch_first=True, enforce_sorted=False)
    output, (h, _) = m.rnn(packed)
    return rnn.pad_packed_sequence(output, True, total_length=N)[0] + h[1, :, :1, None]


@case(one=lambda: nn.LSTMCell(N, N), other=lambda: nn.GRUCell(N, N))
def cells(m, x):
    state, outputs = None, []
    for step in x.unbind(1):
        state = m.one(step, state)
        outputs.append(m.other(*state))
    return torch.stack(outputs, 1)


@case(bag=lambda: nn.EmbeddingBag(N, N, padding_idx=1))
def bags_of_one_length(m, x):
    return x * m.bag(ids_of(x))[:, None]


@case(bag=lambda: nn.EmbeddingBag(N, N, mode="sum", include_last_offset=True), a=linear)
def weighted_bags_with_offsets(m, x):
    kept = x[..., 0] > 0
    offsets = F.pad(kept.sum(1).cumsum(0), (1, 0))
    return x * m.bag(ids_of(x)[kept], offsets, m.a(x)[..., 0][kept])[:, None]


@case(general=True, bag=lambda: nn.EmbeddingBag(N, N, mode="max"))
def bags_by_maximum(m, x):
    return x * m.bag(ids_of(x))[:, None]


@case(w=square, v=vector)
def products(m, x):
    return (m.w @ (x @ m.w.T).tanh()) * (x @ m.v)[..., None]


@case(w=lambda: torch.randn(3, 40, N) / 4)
def slices_of_one_weight(m, x):
    return F.linear(x, m.w[0]).tanh() @ m.w[2] + F.linear(x, m.w[1, :N, :])


@case(w=lambda: torch.randn(40, 40) / 4)
def overlapping_slices(m, x):
    return F.linear(F.linear(x, m.w[:, :N]).tanh(), m.w[:N]) + m.w[3, 2:8]


@case(table=square, bias=lambda: torch.randn(2 * N))
def indexed_tables(m, x):
    places = torch.arange(N, device=x.device)
    return x * m.table[ids_of(x) - N] + m.bias[places[:, None] - places]


@case(a=linear, bias=lambda: nn.Embedding(2 * N, 1))
def attention_bias(m, x):
    places = torch.arange(N, device=x.device)
    bias = m.bias(places[:, None] - places + N).permute(2, 0, 1)
    return F.scaled_dot_product_attention(m.a(x), x, x, bias.masked_fill(bias > 9, -1.0))


@case(v=vector, w=square, slope=lambda: nn.PReLU(N))
def elementwise(m, x):
    x = torch.where(x > 0, x, m.v.exp()).lerp(m.slope(x), m.w.sigmoid())
    return torch.addcmul(m.v, x, m.w) + torch.maximum(x, m.v) + (x.abs() + 1) ** m.v[0]


@case(
    a=lambda: parametrizations.weight_norm(mlp()[0]),
    b=lambda: parametrizations.orthogonal(mlp()[2]),
)
def parametrized(m, x):
    return m.b(m.a(x).tanh())


@case(conv=lambda: parametrizations.weight_norm(nn.Conv1d(N, N, 3, padding=1), dim=2))
def parametrized_convolution(m, x):
    with parametrize.cached():
        return m.conv(m.conv(x).tanh())


@case(a=linear, down=lambda: torch.randn(2, N), up=lambda: torch.randn(N, 2))
def merged_adapter(m, x):
    return F.linear(x, F.normalize(m.a.weight + m.up @ m.down), 2 * m.a.bias)


@case(general=True, w=square)
def masked_by_a_global(m, x):
    return F.linear(x, m.w * MASK.to(x))


@case(w=lambda: torch.randn(N, N, N) / 4, a=linear, v=square)
def einsums(m, x):
    x = m.a(torch.einsum("btd,tde->teb", m.a(x), m.w).permute(2, 0, 1))
    return torch.einsum("ed,...d->e...", m.v, x).permute(1, 2, 0)


@case(w=lambda: torch.randn(N, N, N) / 4, v=lambda: torch.randn(1, N, N))
def stacks_of_matrices(m, x):
    return m.v @ torch.bmm(x.transpose(0, 1), m.w).transpose(0, 1).tanh()


@case(general=True, w=lambda: torch.randn(2, N, N))
def matrices_repeated_for_each_example(m, x):
    return torch.bmm(x.reshape(-1, 3, N), m.w.repeat(len(x), 1, 1)).view_as(x)


@case(general=True, w=square, v=vector)
def einsum_of_three(m, x):
    return torch.einsum("btd,de,e->bte", x, m.w, m.v)


@case(w=lambda: torch.randn(N, N, 1), start=vector, a=linear)
def standardised_weight_and_a_start_added_to_zeros(m, x):
    weight = F.batch_norm(m.w.view(1, N, N), None, None, training=True).view_as(m.w)
    return F.conv1d(x, weight) * m.a(x.new_zeros(len(x), 1, N) + m.start)


@case(general=None, bias=lambda: torch.randn(2 * N), a=linear)
def indexed_by_a_global(m, x):
    return m.a(x) * m.bias[OFFSETS.to(x.device)].view(N, N)


@case(general=True, a=linear, both=lambda: nn.Bilinear(N, N, N))
def bilinear_and_a_weight_with_a_fast_use_too(m, x):
    return m.both(m.a(x), torch.tensordot(x, m.a.weight, 1))


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum((0, 1))


@case(general=True, v=vector, a=linear)
def custom_function(m, x):
    return m.a(Opaque.apply(x, m.v))


@case(general=True, a=linear, b=linear)
def a_layer_on_shared_rows(m, x):
    places = torch.arange(N, device=x.device).to(x)
    return m.b(x) * m.a((places[:, None] * places).sin())


@case(latents=square, norm=lambda: nn.LayerNorm(N), a=linear)
def layers_on_a_parameter(m, x):
    return x * m.a(m.norm(m.latents))


@case(a=linear)
def a_cast_that_changes_nothing(m, x):
    return m.a.to(m.a.weight.dtype)(x)


@case(a=linear, b=linear)
def reordered_examples(m, x):
    return m.b(m.a(x.flip(0)).flip(0))


@case(a=linear, b=linear)
def sorted_examples(m, x):
    order = x[:, 0, 0].argsort(stable=True)
    return m.a(m.b(x)[order])[order.argsort()]


@case(a=linear, b=linear)
def sorted_by_a_list(m, x):
    order = x[:, 0, 0].argsort(stable=True)
    return m.a(m.b(x)[order.tolist()])[order.argsort().tolist()]


@case(a=linear, b=linear)
def sorted_before_the_first_layer(m, x):
    order = x[:, 0, 0].argsort(stable=True)
    return m.b(m.a(x[order])[order.argsort()].flatten(0, 1)).view_as(x)


@case(a=linear)
def sorted_and_put_back_one_by_one(m, x):
    order = x[:, 0, 0].argsort(stable=True)
    h = m.a(x[order])
    return torch.stack([h[i] for i in order.argsort()])


@case(a=linear)
def unpadded_rows_split_by_their_counts(m, x):
    kept = x[..., 0] > 0
    runs = m.a(x[kept]).split(kept.sum(1).tolist())
    return x * torch.stack([run.sum(0) for run in runs])[:, None]


@case(general=None, a=linear)
def a_computed_table(m, x):
    table = m.a(torch.arange(2.0 * N * N).to(x).view(-1, N).cos())
    return x * F.embedding((3 * x[:, 0, 2]).long() % len(table), table)[:, None]


@case(general=None, places=lambda: nn.Embedding(N, N), w=square)
def constants_from_numpy_in_a_checkpoint(m, x):
    def block(x):
        ids, mask = (torch.from_numpy(a).to(x.device) for a in (np.arange(N), np.tri(N) > 0))
        return F.linear(x + m.places(ids), m.w * mask)

    return checkpoint(block, x, use_reentrant=False)


@case(general=True, places=lambda: nn.Embedding(N, N), w=square)
def hooks_on_shared_tensors(m, x):
    places, weight = m.places(torch.arange(N, device=x.device)), m.w.clone()
    for tensor in (places, weight):
        if tensor.requires_grad:
            tensor.register_hook(lambda gradient: None if gradient is None else gradient / 10)
    return F.linear(x + places, weight)


@case(heads=lambda: nn.ModuleList([linear(), linear()]))
def a_head_picked_in_python(m, x):
    both = [head(x) for head in m.heads]
    return torch.stack([both[pick][i] for i, pick in enumerate((x[:, 0, 0] < 0).tolist())])


@case(a=linear, b=linear, norm=lambda: nn.RMSNorm(N, 1e-5), v=vector)
def only_positive_rows(m, x):
    kept = x[..., 0] > 0
    return torch.zeros_like(x).index_put((kept,), m.norm(m.a(m.b(x)[kept]) * m.v))


@case(a=linear, b=linear)
def a_token_of_each_example(m, x):
    return x * m.b(m.a(x)[torch.arange(len(x)), ids_of(x)[:, 0]])[:, None]


@case(a=linear, router=lambda: nn.Linear(N, 3), experts=lambda: nn.ModuleList(mlp() for _ in "abc"))
def experts_in_a_list(m, x):
    rows = m.a(x).flatten(0, 1)
    weight, choice = m.router(rows).softmax(1).max(1)
    output = torch.zeros_like(rows)
    for number, expert in enumerate(m.experts):
        if (mine := choice == number).any():
            output[mine] += expert(rows[mine]) * weight[mine, None]
    return output.view_as(x)


@case(a=linear, w=lambda: torch.randn(3, N, N))
def experts_on_sorted_time_major_rows(m, x):
    rows = m.a(x).transpose(0, 1).flatten(0, 1)
    choice, order = ids_of(x).T.flatten().remainder(3).sort()
    runs = rows.index_select(0, order).split(choice.bincount(minlength=3).tolist())
    served = torch.cat([run @ weight for run, weight in zip(runs, m.w.unbind(), strict=True)])
    return rows.index_add(0, order, served).view(N, -1, N).transpose(0, 1)


@case(a=mlp, b=lambda: parametrizations.weight_norm(linear()), v=vector)
def checkpointed(m, x):
    return checkpoint(lambda x: m.b(m.a(x) * m.v.exp()), x, use_reentrant=False)


@case(a=linear, b=mlp)
def checkpointed_reentrantly(m, x):
    return checkpoint(lambda x: checkpoint(m.b, x, use_reentrant=True), m.a(x), use_reentrant=True)


@case(general=True, a=linear, b=mlp, v=vector)
def checkpointed_on_the_general_path(m, x):
    return checkpoint(lambda x: m.b(Opaque.apply(x, m.v)), m.a(x), use_reentrant=True)
