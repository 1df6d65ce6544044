"""`report_to`: sends a run's settings and figures to MLflow or W&B, and nothing else."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fsdp_dp.job.config import flattened
from fsdp_dp.job.errors import JobError, first_line
from fsdp_dp.job.plugins import optional
from fsdp_dp.job.schema import Config

# The figures that are fixed in advance or noised, with their groups.
_PUBLIC = {"epsilon": "privacy", "learning_rate": "train", "loss_scale": "train"}
_KEPT_HERE = ("seed", "output_dir", "start_from", "data.path", "data.eval_path", "privacy.account")


class Trackers:
    """A resumed run goes on under its `run_id`. One that fails later is dropped, with a word."""

    def __init__(
        self,
        config: Config,
        folder: Path,
        run_id: str,
        mechanism: Mapping[str, Any],
        say: Callable[[str], None],
    ) -> None:
        self._unnoised, self._say = config.report_unnoised, say
        settings = {
            k: v for k, v in flattened(config).items() if k not in _KEPT_HERE and v is not None
        }
        self._each: dict[str, Any] = {}
        for name in config.report_to or ():
            library = optional(name, f"report_to={name}", name)
            try:
                self._each[name] = _KINDS[name](library, folder, run_id, settings | dict(mechanism))
            except Exception as error:
                raise JobError(
                    f"cannot report to {name}: {first_line(error)}; set it up, or drop report_to"
                ) from None

    def log(self, step: int, values: Mapping[str, float | None]) -> None:
        sent = {
            f"{_PUBLIC.get(name, 'not_private')}/{name}": value
            for name, value in values.items()
            if value is not None and (name in _PUBLIC or self._unnoised)
        }
        if not sent:
            return
        for name, tracker in list(self._each.items()):
            with self._or_dropped(name):
                tracker.log(step, sent)

    def close(self, finished: bool) -> None:
        for name, tracker in list(self._each.items()):
            with self._or_dropped(name):
                tracker.close(finished)

    @contextlib.contextmanager
    def _or_dropped(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ending the job would waste the ε that it has spent
            del self._each[name]
            self._say(f"{name} gets no further figures: {first_line(error)}")


class _MLflow:
    """Its client adds no tags of its own, such as the command line."""

    def __init__(self, mlflow: Any, folder: Path, run_id: str, settings: dict[str, Any]) -> None:
        self._client, self._metric = mlflow.MlflowClient(), mlflow.entities.Metric
        name = mlflow.environment_variables.MLFLOW_EXPERIMENT_NAME.get() or "fsdp-dp"
        known = self._client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else self._client.create_experiment(name)
        if earlier := self._client.search_runs([experiment], f"tags.fsdp_dp_run = '{run_id}'"):
            self._id = earlier[0].info.run_id
            return
        run = self._client.create_run(
            experiment, tags={"fsdp_dp_run": run_id}, run_name=folder.name
        )
        self._id = run.info.run_id
        parameters = [mlflow.entities.Param(key, str(value)) for key, value in settings.items()]
        self._client.log_batch(self._id, params=parameters)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        # A step's time shows the size of its draw, so all get the time 0.
        metrics = [self._metric(name, value, 0, step) for name, value in values.items()]
        self._client.log_batch(self._id, metrics)

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if finished else "KILLED")


class _WandB:
    """By default it would upload the terminal's output, with the losses, and the command line."""

    def __init__(self, wandb: Any, folder: Path, run_id: str, settings: dict[str, Any]) -> None:
        quiet = wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            sync_tensorboard=False,
        )
        self._wandb = wandb
        self._run = wandb.init(
            id=run_id, resume="allow", name=folder.name, dir=folder, settings=quiet
        )
        self._run.config.update(settings, allow_val_change=True)
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=int(not finished))
        self._wandb.teardown()  # a rank ends without Python's own clean-up


_KINDS = {"mlflow": _MLflow, "wandb": _WandB}
