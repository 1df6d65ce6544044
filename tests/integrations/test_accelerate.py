import pytest
from torch.utils.data import DataLoader

from fsdp_dp import PrivacyEngine
from tests.support import frameworks as f
from tests.support.pool import device
from tests.support.training import privatise


def accelerator_for(**options):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    return Accelerator(cpu=device().type == "cpu", step_scheduler_with_optimizer=False, **options)


def train(strategy, precision, steps=f.STEPS, save=None, load=None):
    from fsdp_dp.integrations.accelerate import prepare_private

    with f.as_under_torchrun():
        accelerator = accelerator_for(
            mixed_precision=precision or "no", gradient_accumulation_steps=f.PARTS
        )
        model, engine = f.build().train(), PrivacyEngine(seed=f.SEED)
        model, optimizer, loader = prepare_private(
            accelerator,
            engine,
            module=model,
            optimizer=f.optimizer_for(model),
            data_loader=DataLoader(f.records(), batch_size=f.PER_DEVICE, shuffle=True),
            shard=strategy == "fsdp",
            noise_multiplier=f.SIGMA,
            max_grad_norm=f.BOUND,
        )
        assert len(loader) == 3 * f.PARTS
        scheduler = accelerator.prepare(f.schedule(optimizer))
        if load:
            accelerator.load_state(load)
        for batch in (batch for _ in range(2) for batch in loader):
            with accelerator.accumulate(model):
                accelerator.backward(f.loss_of(model, batch))
                with pytest.warns(UserWarning, match="clipping has no effect"):
                    accelerator.clip_grad_norm_(model.parameters(), 1e-3)
                optimizer.step()
                optimizer.zero_grad()
            assert accelerator.sync_gradients != optimizer.accumulating
            if accelerator.sync_gradients:
                scheduler.step()
            if len(engine.accountant) == steps:
                break
        if save:
            accelerator.save_state(save)
            accelerator.wait_for_everyone()
        return f.outcome(model, engine)


@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_it_gives_the_plain_loops_weights_and_epsilon(pool, strategy, precision):
    expected = pool.run(2, f.plain_loop, strategy, precision)[0]
    f.assert_same(pool.run(2, train, strategy, precision)[0], expected, precision)


def test_the_account_travels_in_the_accelerators_state(pool, tmp_path):
    pool.run(2, train, "fsdp", None, steps=2, save=tmp_path)
    resumed = pool.run(2, train, "ddp", None, load=tmp_path)[0]
    f.assert_same(resumed, pool.run(2, f.plain_loop, "ddp", None)[0])


def prepared_first():
    with f.as_under_torchrun():
        model = f.build().to(device())
        with pytest.raises(TypeError, match="prepare_private"):
            privatise(model, optimizer=accelerator_for().prepare(f.optimizer_for(model)))


def test_an_optimizer_that_accelerate_has_prepared_is_refused(pool):
    pool.run(2, prepared_first)
