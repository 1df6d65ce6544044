"""Private QLoRA on chats, with TRL.

    torchrun --standalone --nproc-per-node 2 examples/sft_qlora.py MODEL chats.jsonl OUTPUT

Each line of chats.jsonl has "messages", and a "patient" whose chats are protected together.
"""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import BitsAndBytesConfig
from trl import SFTConfig

from fsdp_dp.integrations.trl import DPSFTTrainer, PrivacyArguments

model, chats, output = sys.argv[1:]
gpu = torch.cuda.is_available()

trainer = DPSFTTrainer(
    model,
    args=SFTConfig(
        output,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        learning_rate=1e-3,
        assistant_only_loss=True,
        packing=True,
        fsdp=True,
        bf16=gpu,
        use_cpu=not gpu,
    ),
    train_dataset=Dataset.from_json(chats),
    quantization_config=BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.bfloat16 if gpu else torch.float32,
    ),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    privacy=PrivacyArguments(target_epsilon=8, user_column="patient", max_records_per_user=2),
)
trainer.train()
trainer.save_model()  # the adapters, and privacy.json
trainer.accelerator.end_training()
