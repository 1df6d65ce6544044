"""What TensorBoard, MLflow and W&B get from DPTrainer. Each writes to a folder."""

import json
import os

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import frameworks as f
from tests.support.trainers import trainer_for

MECHANISM = {
    "delta": 1e-5,
    "noise_multiplier": f.SIGMA,
    "per_example_max_grad_norm": f.BOUND,
    "expected_batch_size": f.PER_DEVICE * f.PARTS,
}


def from_tensorboard(folder):
    events = EventAccumulator(str(next(folder.rglob("events.*")).parent)).Reload()
    stated = json.loads(events.Tensors("args/text_summary")[0].tensor_proto.string_val[0])
    tags = events.Tags()["scalars"]
    return stated, {tag.removeprefix("train/"): events.Scalars(tag)[-1].value for tag in tags}


def from_mlflow(_):
    import mlflow

    data = mlflow.get_run(mlflow.last_active_run().info.run_id).data
    return data.params, data.metrics


def from_wandb(_):
    import wandb

    summary = {name.removeprefix("train/"): value for name, value in dict(wandb.summary).items()}
    stated = dict(wandb.config)
    wandb.finish()
    wandb.teardown()
    return stated, summary


def tracked(folder, read):
    name = read.__name__.removeprefix("from_")
    with f.as_under_torchrun():
        os.environ.update(
            MLFLOW_TRACKING_URI=(folder / "runs").as_uri(), MLFLOW_ALLOW_FILE_STORE="1"
        )
        os.environ.update({f"WANDB_{kind}DIR": str(folder) for kind in ("", "CACHE_", "CONFIG_")})
        trainer = trainer_for(folder, "ddp", report_to=name, logging_steps=1, max_steps=2)
        trainer.train()
        trainer.save_model()  # which pickles the arguments
        return *read(folder), trainer.privacy_engine.get_epsilon(1e-5)


@pytest.mark.parametrize(
    "read",
    [
        from_tensorboard,
        *(pytest.param(r, marks=pytest.mark.slow) for r in (from_mlflow, from_wandb)),
    ],
)
def test_a_tracker_gets_the_mechanism_and_no_setting_without_effect(pool, tmp_path, read):
    stated, metrics, epsilon = pool.run(1, tracked, tmp_path, read)[0]
    expected = MECHANISM | {"gradient_accumulation_steps": f.PARTS}
    assert {name: float(stated[name]) for name in expected} == expected
    assert not stated.keys() & {"max_grad_norm", "noise_seed"}
    expected = MECHANISM | {"epsilon": epsilon}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
