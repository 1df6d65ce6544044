import itertools

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fsdp_dp import PrivacyEngine
from tests.support import frameworks as f
from tests.support.pool import device
from tests.support.trainers import accelerator_for, train_in_accelerate
from tests.support.training import privatise, weights


@pytest.mark.parametrize(
    ("strategy", "precision"),
    [("ddp", None), ("ddp", "bf16"), ("fsdp", None), ("fsdp", "bf16"), ("fsdp", "fp16")],
)
def test_it_gives_the_plain_loops_weights_and_epsilon(pool, strategy, precision):
    expected = pool.run(2, f.plain_loop, strategy, precision)[0]
    f.assert_same(pool.run(2, train_in_accelerate, strategy, precision)[0], expected, precision)


def test_the_account_travels_in_the_accelerators_state(pool, tmp_path):
    pool.run(2, train_in_accelerate, "fsdp", None, steps=2, save=tmp_path)
    assert not list(tmp_path.glob("random_states*"))
    resumed = pool.run(2, train_in_accelerate, "ddp", None, load=tmp_path)[0]
    f.assert_same(resumed, pool.run(2, f.plain_loop, "ddp", None)[0])


def prepared(accelerator, seed, **arguments):
    from fsdp_dp.integrations.accelerate import prepare_private

    torch.manual_seed(seed)
    model, engine = nn.Linear(3, 5), PrivacyEngine(seed=seed)
    data = TensorDataset(torch.randn(24, 3), torch.arange(24))
    usual = {"module": model, "optimizer": f.optimizer_for(model), "shard": True}
    usual |= {"data_loader": DataLoader(data, 2), "noise_multiplier": 1, "max_grad_norm": 1}
    return engine, *prepare_private(accelerator, engine, **usual | arguments)


def two_models(folder):
    from accelerate.utils import gather_object

    with f.as_under_torchrun():
        accelerator, sizes = accelerator_for(gradient_accumulation_steps=2), set()
        runs = [prepared(accelerator, seed) for seed in (1, 2)]
        for batches, (_, model, optimizer, loader) in zip((6, 5), runs, strict=True):
            accelerator.prepare(model, optimizer)  # as a script does that was changed by halves
            for x, numbers in itertools.islice(loader, batches):
                with accelerator.accumulate(model):
                    accelerator.backward(model(x).mean())
                    optimizer.step()
                assert accelerator.gather(numbers).tolist() == gather_object(numbers.tolist())
                sizes.add(len(set(gather_object([len(x)]))))
        assert sizes == {1, 2}
        accelerator.save_model(model, folder / "model")
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        torch.testing.assert_close(load_file(folder / "model/model.safetensors"), weights(model))

        accelerator.free_memory()
        accelerator.step, resumed = 1, [prepared(accelerator, seed) for seed in (1, 2)]
        accelerator.load_state(folder)
        assert [len(run[0].accountant) for run in resumed] == [3, 2]
        torch.testing.assert_close(*([weights(run[1]) for run in both] for both in (resumed, runs)))
        assert accelerator.step == 0


def test_two_sharded_models_are_gathered_exported_and_resumed(pool, tmp_path):
    pool.run(2, two_models, tmp_path)


def prepared_first():
    with f.as_under_torchrun():
        model = f.build().to(device())
        with pytest.raises(TypeError, match="prepare_private"):
            privatise(model, optimizer=accelerator_for().prepare(f.optimizer_for(model)))
        accelerator = accelerator_for()
        with pytest.raises(ValueError, match="loader is prepared already"):
            prepared(accelerator, 0, data_loader=accelerator.prepare(DataLoader(f.records())))
        loader, accelerator.gradient_accumulation_steps = prepared(accelerator, 0)[-1], 3
        with pytest.raises(ValueError, match="gradient_accumulation_steps"):
            next(iter(loader))


def test_what_accelerate_has_prepared_or_changes_later_is_refused(pool):
    pool.run(2, prepared_first)
