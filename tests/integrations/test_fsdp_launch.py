"""`accelerate launch --use_fsdp`, under which only the first rank loads the weights."""

import socket
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.support import chats
from tests.support.commands import TORCHRUN, run

SCRIPT = """
import sys
import torch, transformers
from accelerate import Accelerator, PartialState
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from fsdp_dp import PrivacyEngine
from fsdp_dp.integrations.accelerate import prepare_private
from fsdp_dp.integrations.transformers import DPTrainer, PrivacyArguments

torch.manual_seed(0)
data = [{"input_ids": ids, "labels": ids[0] % 2} for ids in torch.randint(2, 40, (16, 5))]
rank = PartialState(cpu=True).process_index

def load():
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained("base")
    assert model.score.weight.is_meta == (sys.argv[1] == "fsdp" and rank > 0)
    return model

args = transformers.TrainingArguments("out", use_cpu=True, max_steps=2, optim="sgd")
privacy = PrivacyArguments(noise_multiplier=1.0, noise_seed=0)
trainer = DPTrainer(load(), args, train_dataset=data, privacy=privacy)
trainer.train()
trainer.save_model(f"{sys.argv[1]}/trainer")

accelerator, model = Accelerator(cpu=True), load()
model, optimizer, loader = prepare_private(
    accelerator,
    PrivacyEngine(seed=0),
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), 0.1),
    data_loader=DataLoader(data, 4),
    noise_multiplier=1.0,
    max_grad_norm=1.0,
)
for batch in loader:
    accelerator.backward(model(**batch).loss)
    optimizer.step()
accelerator.save_model(model, f"{sys.argv[1]}/loop")
for own in (model, trainer.model):
    assert isinstance(own.score.weight, DTensor) == (sys.argv[1] == "fsdp")
accelerator.end_training()
"""


@pytest.mark.slow
def test_a_new_head_trains_as_under_ddp(tmp_path):
    chats.save_model(tmp_path / "base", tie_word_embeddings=True)
    (tmp_path / "script.py").write_text(SCRIPT)
    plugin = "--use_fsdp", "--fsdp_version=2", "--fsdp_reshard_after_forward=true"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = sys.executable, "-m", "accelerate.commands.launch", "--num_processes=2"
    run([*launch, f"--main_process_port={port}", *plugin, "script.py", "fsdp"], tmp_path)
    run([*TORCHRUN, "--nproc-per-node=2", "script.py", "ddp"], tmp_path)
    for kind in ("trainer", "loop"):
        files = (tmp_path / way / kind / "model.safetensors" for way in ("fsdp", "ddp"))
        torch.testing.assert_close(*map(load_file, files))
