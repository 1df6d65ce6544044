"""Tiny pretrained models in folders, and jobs that run on the pool's ranks."""

import contextlib
import io
import json
import signal

import torch
import transformers
from tokenizers import Tokenizer, pre_tokenizers, processors
from tokenizers.models import WordLevel

from fsdp_dp.job.config import load_config
from fsdp_dp.job.train import train
from tests.support import models
from tests.support.pool import device

WORDS = ["<pad>", "</s>", "<unk>", "user", "assistant", ":", *(f"w{n}" for n in range(6, 41))]
BRIEF = ["train.steps=12", "train.batch_size=24", "train.learning_rate=0.02", "seed=0"]
BRIEF += ["train.warmup_steps=0", "privacy.noise_multiplier=0.1", "precision=fp32"]
BRIEF += ["data.max_length=16", "data.eval_fraction=0", "privacy.accountant=rdp"]


def save_pretrained(kind, folder):
    torch.manual_seed(0)
    shape = models.LAYERS | {"hidden_size": 16, "vocab_size": len(WORDS)}
    if kind in ("vit", "resnet"):
        settings = transformers.ViTConfig(image_size=8, patch_size=4, **shape)
        if kind == "resnet":
            settings = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
        transformers.AutoModelForImageClassification.from_config(settings).save_pretrained(folder)
        processor = {"image_processor_type": "ViTImageProcessor", "size": 8}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
        return
    words = Tokenizer(WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    special = {"eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    if kind == "bert":
        model = transformers.BertForMaskedLM(transformers.BertConfig(**shape | models.NO_DROPOUT))
    else:
        model = getattr(models, kind)()[0]
        model.config.update({"decoder_start_token_id": 0} if kind == "t5" else {})
    model.to(torch.bfloat16 if kind == "llama" else torch.float32).save_pretrained(folder)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def run_job(folder, config, *overrides):
    """Run a job on this rank, in `folder`, and return what it printed."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
            train(load_config(config, [*BRIEF, "output_dir=out", *overrides]), config, device())
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return output.getvalue()


def metrics(folder, name):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line[name] for line in lines if name in line]
