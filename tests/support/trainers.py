"""The run of `frameworks.plain_loop` under Hugging Face's Trainer, Accelerate and Lightning."""

import itertools

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader

from fsdp_dp import PrivacyEngine
from tests.support import frameworks as f
from tests.support.pool import device

NOISE = {"noise_multiplier": f.SIGMA, "noise_seed": f.SEED}
PEOPLE = {"user_column": "patient", "max_records_per_user": 2}


def bert(head, **options):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=41, num_hidden_layers=1, **sizes, **options)
    return getattr(transformers, f"BertFor{head}")(config)


def lora():
    return get_peft_model(f.build(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


def arguments(folder, strategy, precision=None, **options):
    """Return those of `TrainingArguments`, or of one of TRL's configs."""
    return {
        "output_dir": str(folder),
        "per_device_train_batch_size": f.PER_DEVICE,
        "gradient_accumulation_steps": f.PARTS,
        "max_steps": f.STEPS,
        "learning_rate": f.RATE,
        "save_strategy": "no",
        "logging_steps": 100,
        "use_cpu": device().type == "cpu",
        "fsdp": strategy == "fsdp",
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "disable_tqdm": True,
    } | options


def trainer_for(
    folder, strategy, precision=None, build=f.build, privacy=None, own=None, methods=None, **options
):
    from fsdp_dp.integrations.transformers import DPTrainer, PrivacyArguments

    args = transformers.TrainingArguments(**arguments(folder, strategy, precision, **options))
    privacy = privacy or NOISE
    usual = {
        "train_dataset": f.records(),
        "eval_dataset": f.records()[:5],
        "optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": f.RATE, "momentum": 0.9}),
    }
    return type("Trainer", (DPTrainer,), methods or {})(
        build(),
        args,
        privacy=PrivacyArguments(per_example_max_grad_norm=f.BOUND, **privacy),
        **usual | (own or {}),
    )


def trained(trainer, resume=None):
    """Train, and return the outcome and the logs."""
    trainer.train(resume_from_checkpoint=resume)
    dist.barrier()
    return f.outcome(trainer.model, trainer.privacy_engine), trainer.state.log_history


def train(*args, resume=None, **options):
    with f.as_under_torchrun():
        return trained(trainer_for(*args, **options), resume)


def accelerator_for(**options):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    return Accelerator(cpu=device().type == "cpu", step_scheduler_with_optimizer=False, **options)


def train_in_accelerate(strategy, precision, steps=f.STEPS, save=None, load=None, private=None):
    from fsdp_dp.integrations.accelerate import prepare_private

    with f.as_under_torchrun():
        accelerator = accelerator_for(
            mixed_precision=precision or "no", gradient_accumulation_steps=f.PARTS
        )
        people = "user_column" in (private or {})
        data = f.with_people() if people else f.records()
        model, engine = f.build().train(), PrivacyEngine(seed=f.SEED)
        model, optimizer, loader = prepare_private(
            accelerator,
            engine,
            module=model,
            optimizer=f.optimizer_for(model),
            data_loader=DataLoader(data, batch_size=f.PER_DEVICE, shuffle=True),
            shard=strategy == "fsdp",
            noise_multiplier=f.SIGMA,
            max_grad_norm=f.BOUND,
            **private or {},
        )
        assert len(loader) == (2 if people else 3) * f.PARTS
        scheduler = accelerator.prepare(f.schedule(optimizer))
        if load:
            accelerator.load_state(load)
        for batch in itertools.chain(accelerator.skip_first_batches(loader, 4), loader, loader):
            assert batch.keys() == {"input_ids", "labels"}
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


def train_in_lightning(
    folder, strategy, precision, resume=None, steps=f.STEPS, noise=None, **options
):
    import lightning as L
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins import MixedPrecision

    from fsdp_dp.integrations.lightning import DPStrategy

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = f.build().train()

        def training_step(self, batch):
            return f.loss_of(self.model, batch)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if resume is None and self.current_epoch == 0 and batch_idx == f.PARTS:
                self.trainer.save_checkpoint(folder / "mid-draw.ckpt")

        def validation_step(self, batch):
            self.log("loss", f.loss_of(self.model, batch))

        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == steps
            optimizer = f.optimizer_for(self)
            return [optimizer], [{"scheduler": f.schedule(optimizer), "interval": "step"}]

    if precision == "fp16":  # on the CPU, Lightning would turn the name into bf16
        options["plugins"] = MixedPrecision("16-mixed", device().type)
    elif precision:
        options["precision"] = "bf16-mixed"
    engine, module = PrivacyEngine(seed=f.SEED), Module()
    private = {"max_grad_norm": f.BOUND, **(noise or {"noise_multiplier": f.SIGMA})}
    each_step = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    options.setdefault("callbacks", each_step)
    with f.as_under_torchrun():
        trainer = L.Trainer(
            accelerator=device().type,
            devices=2,
            strategy=DPStrategy(engine, shard=strategy == "fsdp", **private),
            max_steps=steps,
            accumulate_grad_batches=f.PARTS,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
        records = f.with_people() if "user_column" in private else f.records()
        loaders = (DataLoader(data, f.PER_DEVICE) for data in (records, records[:4]))
        trainer.fit(module, *loaders, ckpt_path=resume)
        assert getattr(trainer.precision_plugin, "scaler", None) is None
        assert (trainer.optimizers[0].loss_scale > 1) == (precision == "fp16")
        return f.outcome(module.model, engine)
