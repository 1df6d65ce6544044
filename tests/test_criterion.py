import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fsdp_dp import UnsupportedModelError
from tests.support import reference
from tests.support.models import shaken
from tests.support.pool import device
from tests.support.training import privatise, wrap

N = 4


def labels():
    y = torch.randint(N, (N, N))
    y[0, 1:] = y[1, :2] = -100
    return y


def ctc(criterion, output, y):
    lengths = torch.full((len(y),), N)
    return criterion(output.log_softmax(2).transpose(0, 1), y[:, 1:], lengths, y[:, 0])


def directly(criterion, output, y):
    return criterion(output, y)


def flattened(criterion, output, y):
    return criterion(output.flatten(0, 1), y.flatten())


# The criterion, its targets, and how it is called on an output (examples, N, N).
CASES = {
    "flattened tokens": (nn.CrossEntropyLoss(label_smoothing=0.1), labels, flattened),
    "classes second": (nn.NLLLoss(), labels, lambda c, o, y: c(o.log_softmax(1), target=y)),
    "summed tokens": (nn.CrossEntropyLoss(reduction="sum"), labels, flattened),
    "soft labels": (nn.CrossEntropyLoss(), lambda: torch.rand(N, N, N), directly),
    "squared error": (nn.MSELoss(), lambda: torch.randn(N, N, N), directly),
    "binary": (nn.BCEWithLogitsLoss(), lambda: torch.rand(N, N, N), directly),
    "batchmean": (nn.KLDivLoss(reduction="batchmean"), lambda: torch.rand(N, N, N), directly),
    "CTC": (nn.CTCLoss(), lambda: torch.tensor([[1, 1, 2], [2, 3, 1]] * 2), ctc),
    "triplet": (nn.TripletMarginLoss(5), labels, lambda c, o, y: c(o[:, 0], o[:, 1], o[:, 2])),
    "function": (lambda o, y: (o - y).abs().sum((1, 2)), lambda: torch.randn(N, N, N), directly),
}


def check(stock, y, call, private_call=None, divisor=N, **options):
    model, x = shaken(nn.Linear(N, N)), torch.randn(N, N, N)
    gradients = reference.example_gradients(model, lambda m, x, y: call(stock, m(x), y).sum(), x, y)
    bound = reference.median_norm(gradients)
    model, optimizer, criterion, _ = privatise(
        wrap(model, "single"), criterion=stock, max_grad_norm=bound, **options
    )
    loss = (private_call or call)(criterion, model(x.to(device())), y.to(device()))
    assert isinstance(loss, torch.Tensor)
    loss.backward()
    optimizer.step()
    actual = {name: divisor * p.grad.cpu() for name, p in model.named_parameters()}
    reference.assert_matches(actual, reference.clipped_sum(gradients, bound), 1e-5)


@pytest.mark.parametrize("case", CASES)
def test_each_example_gets_the_loss_it_would_have_alone(case):
    torch.manual_seed(0)
    stock, targets, call = CASES[case]
    check(stock, targets(), call)


def test_opacus_shape_argument():
    stock = nn.CrossEntropyLoss()
    check(stock, labels(), flattened, lambda c, o, y: c(o.view(-1, N), y.view(-1), shape=o.shape))
    assert stock.reduction == "mean"


def test_a_summed_loss_is_not_divided():
    check(
        nn.MSELoss(reduction="sum"), torch.randn(N, N, N), directly, divisor=1, loss_reduction="sum"
    )


def test_a_plain_loss_takes_the_same_path():
    check(nn.MSELoss(), torch.randn(N, N, N), directly, lambda _, o, y: F.mse_loss(o, y))


def test_class_weights_scale_an_examples_loss():
    weight, logits, y = torch.tensor([1.0, 3.0]), torch.randn(N, 2), torch.tensor([0, 1, 1, 0])
    criterion = privatise(nn.Linear(1, 1), criterion=nn.CrossEntropyLoss(weight))[2]
    expected = (weight[y] * F.cross_entropy(logits, y, reduction="none")).mean()
    torch.testing.assert_close(criterion(logits, y), expected)


def test_an_example_with_no_label_counts_as_zero():
    criterion = privatise(nn.Linear(1, 1))[2]
    logits, y = torch.randn(2, N).bfloat16(), torch.tensor([1, -100])
    torch.testing.assert_close(criterion(logits, y), F.cross_entropy(logits.float(), y) / 2)


def test_evaluation_gives_the_training_loss():
    model, _, criterion, _ = privatise(nn.Linear(N, N))
    x, y = torch.randn(N, N, N), labels()
    expected = flattened(criterion, model(x), y)
    with torch.no_grad():
        assert flattened(criterion, model(x), y) == expected


def test_evaluation_of_joined_batches_counts_their_rows():
    model, _, criterion, _ = privatise(nn.Linear(N, N), criterion=nn.MSELoss(reduction="sum"))
    x = torch.randn(8, N)
    with torch.no_grad():
        joined = criterion(torch.cat([model(half) for half in x.split(4)]), x)
        torch.testing.assert_close(joined, (model(x) - x).square().sum() / 8)


def test_one_squeezed_example():
    model, _, criterion, _ = privatise(nn.Linear(N, 1), criterion=nn.MSELoss())
    output = model(torch.randn(1, N)).squeeze()
    assert criterion(output, torch.tensor(0.0)) == output.square()


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    ("stock", "width"), [(nn.MSELoss(), 1), (nn.MSELoss(), N), (lambda o, y: (o - y) ** 2, 1)]
)
def test_targets_that_broadcast_over_the_batch_are_refused(stock, width):
    model, _, criterion, _ = privatise(nn.Linear(N, width), criterion=stock)
    with pytest.raises(UnsupportedModelError, match="each other's targets"):
        criterion(model(torch.randn(N, N)), torch.randn(N))


def test_a_function_that_reduces_is_refused():
    criterion = privatise(nn.Linear(1, 1), criterion=F.mse_loss)[2]
    with pytest.raises(ValueError, match="one loss per example"):
        criterion(torch.ones(2), torch.ones(2))
