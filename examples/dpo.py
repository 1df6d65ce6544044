"""Private preference training, with TRL.

    torchrun --standalone --nproc-per-node 2 examples/dpo.py MODEL pairs.jsonl OUTPUT

Each line of pairs.jsonl has a "prompt", and a "chosen" and a "rejected" answer.
"""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig

from fsdp_dp.integrations.trl import DPDPOTrainer, PrivacyArguments

model, pairs, output = sys.argv[1:]
gpu = torch.cuda.is_available()

trainer = DPDPOTrainer(
    model,
    args=DPOConfig(
        output,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
        num_train_epochs=1,
        learning_rate=1e-4,
        bf16=gpu,
        use_cpu=not gpu,
    ),
    train_dataset=Dataset.from_json(pairs),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    privacy=PrivacyArguments(target_epsilon=8),
)
trainer.train()
trainer.save_model()  # the adapters, and privacy.json
trainer.accelerator.end_training()
