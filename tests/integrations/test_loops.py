"""The batch is followed from the loader to the loss under each framework."""

import contextlib
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader, default_collate

from fsdp_dp import BatchMemoryManager, PrivacyEngine, UnsupportedModelError
from tests.support import frameworks as f
from tests.support import reference
from tests.support.pool import device
from tests.support.trainers import accelerator_for, trainer_for
from tests.support.training import privatise, weights

DRAWN = 2 * f.PER_DEVICE * f.PARTS
STEPS = 4  # the last is in the second epoch


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 6), nn.SiLU(), nn.Linear(6, 4))

    def forward(self, x, labels=None):
        logits = self.layers(x)
        if labels is None:
            return {"logits": logits}
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def records():
    generator = torch.Generator().manual_seed(0)
    x = 8 * torch.randn(24, 5, 3, generator=generator)
    labels = torch.randint(4, (24, 5), generator=generator)
    labels[torch.arange(5) > torch.arange(24)[:, None] % 5] = -100
    return [{"x": row, "labels": own} for row, own in zip(x, labels, strict=True)]


def token_losses(model, x, labels):
    return F.cross_entropy(model(x)["logits"].mT, labels, reduction="none")


def each_rows_loss(model, x, labels):
    return token_losses(model, x, labels).sum(1) / (labels >= 0).sum(1)


def own_loss(model, x, labels):
    return model(x, labels)["loss"]


def views(model, x, labels):
    return each_rows_loss(model, torch.cat([x, x.flip(2)]), labels.repeat(2, 1))


def over_all_tokens(model, x, labels):
    return token_losses(model, x, labels).sum() / (labels >= 0).sum()


def mixup_in_the_loop(model, x, labels):
    return each_rows_loss(model, 0.7 * x + 0.3 * x.roll(1, 0), labels)


def two_views(records):
    flipped = [record | {"x": record["x"].flip(1)} for record in records]
    return default_collate([view for pair in zip(records, flipped, strict=True) for view in pair])


def mixup(records):
    batch = default_collate(records)
    return batch | {"x": 0.7 * batch["x"] + 0.3 * batch["x"].roll(1, 0)}


def sgd(model):
    return torch.optim.SGD(model.parameters(), f.RATE)


def under_trainer(folder, engine, model, loss, collate, shard, **privacy):
    def compute_loss(self, model, inputs, **_):
        return loss(model, **inputs)

    trainer_for(
        folder,
        "fsdp" if shard else "ddp",
        build=lambda: model,
        privacy={"noise_multiplier": 0.0, **privacy},
        own={
            "engine": engine,
            "train_dataset": records(),
            "data_collator": collate,
            "optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": f.RATE}),
        },
        methods={} if loss is own_loss else {"compute_loss": compute_loss},  # it is the default
        max_steps=STEPS,
        lr_scheduler_type="constant",
        logging_steps=1,
        remove_unused_columns=False,
    ).train()


def under_accelerate(folder, engine, model, loss, collate, shard, **privacy):
    from fsdp_dp.integrations.accelerate import prepare_private

    accelerator = accelerator_for(gradient_accumulation_steps=f.PARTS)
    model, optimizer, loader = prepare_private(
        accelerator,
        engine,
        module=model,
        optimizer=sgd(model),
        data_loader=DataLoader(records(), f.PER_DEVICE, collate_fn=collate),
        shard=shard,
        noise_multiplier=0.0,
        max_grad_norm=f.BOUND,
        **privacy,
    )
    for batch in itertools.islice(itertools.chain(loader, loader), STEPS * f.PARTS):
        with accelerator.accumulate(model):
            accelerator.backward(value := loss(model, **batch).mean())
            accelerator.gather(value).mean().item()
            optimizer.step()
            optimizer.zero_grad()


def fit_lightning(model, loss, optimizer, loader, **options):
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            value = loss(self.model, **batch).mean()
            self.log("loss", value, on_epoch=True, sync_dist=True)
            return value

        def configure_optimizers(self):
            return optimizer or sgd(self)

    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    options |= dict.fromkeys(quiet, False)
    trainer = L.Trainer(accelerator=device().type, devices=dist.get_world_size(), **options)
    trainer.fit(Module(), loader)


def under_lightning(folder, engine, model, loss, collate, shard, **privacy):
    from fsdp_dp.integrations.lightning import DPStrategy

    strategy = DPStrategy(
        engine, shard=shard, noise_multiplier=0.0, max_grad_norm=f.BOUND, **privacy
    )
    loader = DataLoader(records(), f.PER_DEVICE, collate_fn=collate)
    options = {"max_steps": STEPS, "accumulate_grad_batches": f.PARTS}
    fit_lightning(model, loss, None, loader, strategy=strategy, **options)


FRAMEWORKS = pytest.mark.parametrize("fit", [under_trainer, under_accelerate, under_lightning])


@contextlib.contextmanager
def without_a_warning():
    with f.as_under_torchrun(), warnings.catch_warnings(record=True, action="always") as caught:
        warnings.filterwarnings("ignore", "This . holds only while the seed")
        # The frameworks' own advice.
        warnings.filterwarnings("ignore", ".*(many workers|is deprecated|pin_memory|sync_dist)")
        yield
    assert not caught, [str(warning.message) for warning in caught]


def change_of(model):
    start = Tagger().state_dict()
    return {name: value - start[name] for name, value in weights(model).items()}


def train(fit, folder, loss, collate, shard, **privacy):
    engine, model = PrivacyEngine(accountant="rdp", seed=f.SEED), Tagger()
    with without_a_warning():
        fit(folder, engine, model, loss, collate, shard, **privacy)
    return change_of(model), engine.privacy_record(1e-5)


def expected_change(loss, collate, steps=STEPS):
    """Return what DP-SGD with no noise adds to the weights, one example at a time in float64."""
    engine, model, data = PrivacyEngine(seed=f.SEED), Tagger().double(), records()
    draws = privatise(nn.Linear(1, 1), range(24), batch_size=DRAWN, engine=engine)[-1]
    norms = []
    for draw in [*draws, *draws][:steps]:
        gradients = []
        for batch in (collate([data[index]]) for index in draw.tolist()):
            model.zero_grad()
            loss(model, batch["x"].double(), batch["labels"]).mean().backward()
            gradients.append({name: p.grad for name, p in model.named_parameters()})
        norms += map(reference.norm, gradients)
        for name, total in reference.clipped_sum(gradients, f.BOUND).items():
            model.get_parameter(name).data -= f.RATE * total / DRAWN
    assert min(norms) < f.BOUND < max(norms)
    return change_of(model)


@FRAMEWORKS
@pytest.mark.parametrize(
    ("loss", "collate", "shard"),
    [
        (own_loss, default_collate, True),
        (views, default_collate, False),
        (each_rows_loss, two_views, True),
    ],
)
def test_a_sound_loop_is_exact_at_the_poisson_rate(pool, tmp_path, fit, loss, collate, shard):
    change, record = pool.run(2, train, fit, tmp_path, loss, collate, shard)[0]
    reference.assert_matches(change, expected_change(loss, collate), 1e-4)
    assert (record["sampler"], record["sample_rate"], record["steps"]) == ("poisson", 1 / 3, STEPS)
    assert "epsilon_is_checked" not in record


def refusal(fit, folder, loss, collate, shard):
    engine, model = PrivacyEngine(accountant="rdp", seed=f.SEED), Tagger()
    with f.as_under_torchrun(), pytest.raises(UnsupportedModelError) as refused:
        fit(folder, engine, model, loss, collate, shard)
    assert len(engine.accountant) == 0
    torch.testing.assert_close(weights(model), Tagger().state_dict(), atol=0, rtol=0)
    return str(refused.value)


@FRAMEWORKS
@pytest.mark.parametrize(
    ("loss", "collate", "shard", "fault", "line"),
    [
        (over_all_tokens, default_collate, True, "the loss mixes", "/ (labels >= 0).sum()"),
        (mixup_in_the_loop, default_collate, False, "the loop mixes", "x.roll(1, 0)"),
        (each_rows_loss, mixup, False, "the loader's collate_fn mixes", "def mixup(records)"),
    ],
)
def test_all_ranks_refuse_mixing_by_its_line(
    pool, tmp_path, fit, loss, collate, shard, fault, line
):
    for message in pool.run(2, refusal, fit, tmp_path, loss, collate, shard):
        assert message.startswith(fault)
        assert line in message


@FRAMEWORKS
def test_with_no_check_the_record_says_so(pool, tmp_path, fit):
    _, record = pool.run(2, train, fit, tmp_path, over_all_tokens, mixup, False, check_loop=False)[
        0
    ]
    assert (record["sampler"], record["steps"]) == ("poisson", STEPS)
    assert record["epsilon_is_checked"] is False


def stock_trainer(folder, model, optimizer, loader):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return loader

    args = transformers.TrainingArguments(
        str(folder),
        use_cpu=device().type == "cpu",
        num_train_epochs=2,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(model, args, train_dataset=records(), optimizers=(optimizer, None)).train()


def stock_accelerate(folder, model, optimizer, loader):
    from accelerate.utils import send_to_device

    accelerator = accelerator_for()
    for _ in range(2):
        for batch in itertools.islice(loader, len(loader)):
            accelerator.backward(own_loss(model, **send_to_device(batch, accelerator.device)))
            optimizer.step()


def stock_lightning(folder, model, optimizer, loader):
    fit_lightning(model, own_loss, optimizer, loader, max_epochs=2)


def under_the_memory_manager(fit, folder):
    engine, model = PrivacyEngine(accountant="rdp", seed=f.SEED), Tagger().to(device())
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=sgd(model),
        data_loader=DataLoader(records(), DRAWN),
        noise_multiplier=0.0,
        max_grad_norm=f.BOUND,
    )
    cut = BatchMemoryManager(data_loader=loader, max_physical_batch_size=3, optimizer=optimizer)
    with without_a_warning(), cut as small:
        fit(folder, model, optimizer, small)
    return change_of(model), engine.privacy_record(1e-5)


@pytest.mark.parametrize("fit", [stock_trainer, stock_accelerate, stock_lightning])
def test_a_stock_loop_that_stops_at_the_managers_length_loses_no_step(pool, tmp_path, fit):
    change, record = pool.run(1, under_the_memory_manager, fit, tmp_path)[0]
    assert (record["sampler"], record["steps"]) == ("poisson", 6)
    reference.assert_matches(change, expected_change(own_loss, default_collate, 6), 1e-4)
