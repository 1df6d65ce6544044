"""A plain FSDP2 loop that trains a language model privately, generates and saves.

    torchrun --standalone --nproc-per-node 2 examples/fsdp_loop.py MODEL notes.txt OUTPUT

Each line of notes.txt is one record.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from fsdp_dp import FSDP2Wrapper, PrivacyEngine

name, notes, output = sys.argv[1:]
gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpu else torch.device("cpu")
dist.init_process_group(device_id=device if gpu else None)

tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
texts = [line for line in Path(notes).read_text("utf-8-sig").splitlines() if line.strip()]
rows = tokenizer(texts, truncation=True, max_length=128)["input_ids"]
records = [{"input_ids": ids, "labels": ids} for ids in rows]

model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
model = FSDP2Wrapper(model, precision="bf16" if gpu else None)
engine = PrivacyEngine(secure_mode=True)
model, optimizer, loader = engine.make_private_with_epsilon(
    module=model.train(),
    optimizer=torch.optim.AdamW(model.parameters(), lr=1e-4),
    data_loader=DataLoader(records, 32, collate_fn=DataCollatorForSeq2Seq(tokenizer)),
    lengths=[len(ids) for ids in rows],
    max_physical_batch_size=8,
    target_epsilon=8,
    target_delta=1e-5,
    epochs=1,
    max_grad_norm=1.0,
)
for batch in loader:
    model(**batch.to(device), use_cache=False).loss.backward()
    optimizer.step()

# All ranks call these two, as each holds only a slice of the model.
prompt = tokenizer("The patient", return_tensors="pt").to(device)
sample = model.eval().generate(**prompt, max_new_tokens=20, do_sample=True)
model.save_pretrained(output)

if dist.get_rank() == 0:
    tokenizer.save_pretrained(output)
    Path(output, "privacy.json").write_text(json.dumps(engine.privacy_record(1e-5), indent=2))
    print("Sample:", tokenizer.decode(sample[0]))
dist.destroy_process_group()
