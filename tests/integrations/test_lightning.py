from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from fsdp_dp import PrivacyEngine
from tests.support import frameworks as f
from tests.support.pool import device
from tests.support.trainers import train_in_lightning as train

FORMAT_1 = Path(__file__).with_name("lightning-1.ckpt")  # of `train`, after two steps


@pytest.mark.parametrize(
    ("strategy", "precision"),
    [("ddp", None), ("ddp", "bf16"), ("fsdp", None), ("fsdp", "bf16"), ("ddp", "fp16")],
)
def test_it_gives_the_plain_loops_weights_and_epsilon(pool, tmp_path, strategy, precision):
    expected = pool.run(2, f.plain_loop, strategy, precision)[0]
    actual = pool.run(2, train, tmp_path, strategy, precision, gradient_clip_val=1e-3)[0]
    f.assert_same(actual, expected, precision)


def test_the_account_travels_in_lightnings_checkpoint(pool, tmp_path):
    expected = pool.run(2, train, tmp_path, "fsdp", None)[0]
    last = torch.load(tmp_path / f"step={f.STEPS}.ckpt", weights_only=True)["state_dict"]
    assert torch.equal(last["model.lm_head.weight"], expected[0]["lm_head.weight"])
    for strategy, name in (("fsdp", "step=2"), ("ddp", "step=3"), ("ddp", "mid-draw")):
        saved = tmp_path / f"{name}.ckpt"  # step 3 ends an epoch
        f.assert_same(pool.run(2, train, tmp_path / "on", strategy, None, saved)[0], expected)


def test_a_checkpoint_of_format_1_resumes_and_a_longer_run_meets_its_target(pool, tmp_path):
    expected = pool.run(2, f.plain_loop, "ddp", None)[0]
    f.assert_same(pool.run(2, train, tmp_path, "ddp", None, FORMAT_1)[0], expected)
    noise = {"target_epsilon": 9.0, "target_delta": 1e-5}
    _, epsilon, steps = pool.run(2, train, tmp_path / "on", "ddp", None, FORMAT_1, 8, noise)[0]
    assert steps == 8
    assert 8.9 < epsilon <= 9


def test_an_epoch_that_lightning_cut_short_is_not_resumed(pool, tmp_path):
    options = {"limit_train_batches": 2 * f.PARTS, "max_epochs": 3}
    expected = pool.run(2, train, tmp_path, "ddp", None, **options)[0]
    saved = tmp_path / "step=2.ckpt"
    f.assert_same(pool.run(2, train, tmp_path / "on", "ddp", None, saved, **options)[0], expected)


def refusals(folder):
    from lightning.pytorch.callbacks import LearningRateFinder, WeightAveraging

    from fsdp_dp.integrations.lightning import DPStrategy

    for options, message in [
        ({"limit_train_batches": 3}, "multiple of accumulate_grad_batches"),
        ({"callbacks": LearningRateFinder()}, "losses with no noise"),
        ({"callbacks": WeightAveraging()}, "drop shard=True"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(folder, "fsdp", None, **options)
    with pytest.raises(ValueError, match="start_method"):
        DPStrategy(ddp_options={"start_method": "spawn"})


def test_what_it_cannot_follow_is_refused_before_training(pool, tmp_path):
    pool.run(2, refusals, tmp_path)


def fit_to_a_target(folder, batch_size, resume=None, **options):
    import lightning as L
    from lightning.pytorch.callbacks import ModelCheckpoint

    from fsdp_dp.integrations.lightning import DPStrategy

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).mean()

        def configure_optimizers(self):
            return f.optimizer_for(self)

    engine, target = PrivacyEngine(accountant="rdp"), {"target_epsilon": 8, "target_delta": 1e-5}
    with f.as_under_torchrun():
        L.Trainer(
            accelerator=device().type,
            devices=2,
            strategy=DPStrategy(engine, max_grad_norm=1, **target, **options),
            max_epochs=2,
            callbacks=ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
            logger=False,
            enable_progress_bar=False,
        ).fit(Module(), DataLoader(torch.ones(24, 2), batch_size), ckpt_path=resume)
        return engine.accountant.history, engine.get_epsilon(1e-5)


def test_a_resume_with_another_batch_size_meets_its_target(pool, tmp_path):
    pool.run(2, fit_to_a_target, tmp_path, 3)
    history, epsilon = pool.run(2, fit_to_a_target, tmp_path / "on", 6, tmp_path / "step=4.ckpt")[0]
    assert [steps for _, _, steps in history] == [4, 2]
    assert 7.9 < epsilon <= 8


def test_the_rest_of_a_paid_epoch_keeps_its_noise(pool, tmp_path):
    expected = pool.run(2, fit_to_a_target, tmp_path, 3, poisson_sampling=False)
    for step in (2, 6):
        saved = tmp_path / f"step={step}.ckpt"
        actual = pool.run(2, fit_to_a_target, tmp_path / "on", 3, saved, poisson_sampling=False)
        assert actual == expected
