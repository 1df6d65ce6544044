"""`generate` and `save_pretrained` of a sharded model."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from torch.distributed.tensor import DTensor

from fsdp_dp import FSDP2Wrapper, language_model_loss
from fsdp_dp.parallel import whole_model
from tests.support import models
from tests.support.pool import device
from tests.support.training import privatise, weights, wrap


def llama():
    return models.llama()[0]


def lora():
    options = {"task_type": "CAUSAL_LM", "init_lora_weights": False, "modules_to_save": ["norm"]}
    return get_peft_model(llama(), LoraConfig(r=2, **options))


def t5():
    return models.t5(decoder_start_token_id=0)[0]


def train_a_step(model, optimizer, loader):
    ids = next(iter(loader))[0].to(device())
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    language_model_loss(model.train()(input_ids=ids, **more).logits, ids).mean().backward()
    optimizer.step()


def private(build, strategy):
    model = wrap(build(), strategy)
    data = torch.utils.data.TensorDataset(models.llama()[1])
    return privatise(model, data, batch_size=len(data), criterion=None)


def generate_between_steps(build, strategy):
    """The ranks have prompts of their own, and stop at different lengths."""
    rank, (model, *rest) = dist.get_rank(), private(build, strategy)
    prompt, texts = torch.arange(3, 6 + rank, device=device())[None], []
    for _ in range(2):
        tokens = model.eval().generate(input_ids=prompt, max_new_tokens=2 + 3 * rank)
        texts.append(tokens.tolist())
        train_a_step(model, *rest)
    return texts, weights(model)


@pytest.mark.parametrize("build", [llama, lora, t5])
def test_it_generates_what_the_whole_model_does_and_trains_on(pool, build):
    actual, expected = (pool.run(2, generate_between_steps, build, s) for s in ("fsdp", "ddp"))
    assert [own[0] for own in actual] == [own[0] for own in expected]
    torch.testing.assert_close(actual[0][1], expected[0][1], atol=1e-5, rtol=0)


def whisper():
    """It calls itself to detect the language, and then its encoder alone."""
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    config = transformers.WhisperConfig(
        **{f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in sizes.items()},
        **{f"{token}_token_id": 1 for token in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=40,
        num_mel_bins=4,
        d_model=8,
        max_source_positions=4,
        begin_suppress_tokens=None,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config.lang_to_id = {"<|en|>": 5, "<|de|>": 6}
    return model.to(device()).eval()


def transcribe(precision):
    audio = torch.linspace(-1, 1, 32, device=device()).view(1, 4, 8)
    model = FSDP2Wrapper(whisper(), precision=precision)
    tokens = model.generate(audio, max_new_tokens=3)
    assert tokens.equal(whisper().generate(audio, max_new_tokens=3))
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_it_generates_from_audio(pool, precision):
    pool.run(2, transcribe, precision)


def save(build, folder):
    model, *rest = private(build, "fsdp")
    train_a_step(model, *rest)
    model.save_pretrained(folder)
    assert list(folder.glob("*.safetensors"))  # on every rank, once it returns
    saved = weights(model)
    train_a_step(model, *rest)
    return saved


@pytest.mark.parametrize("build", [llama, lora, t5])
def test_save_pretrained_saves_it_whole(pool, tmp_path, build):
    expected = pool.run(2, save, build, tmp_path)[0]
    if build is lora:
        loaded = PeftModel.from_pretrained(llama(), tmp_path)
    else:
        loaded = type(build()).from_pretrained(tmp_path)
    torch.testing.assert_close(dict(loaded.state_dict()), expected, atol=0, rtol=0)


def save_wrongly(folder):
    model = wrap(llama(), "fsdp")
    with pytest.raises((OSError, RuntimeError), match=r"Not a directory|failed on rank 0"):
        model.save_pretrained(folder / "file" / "model")
    if dist.get_rank() == 0:
        impatient = mock.patch.object(whole_model, "_SECONDS_TO_SAVE", 0.1)
        with impatient, pytest.raises(RuntimeError, match="not under `if rank == 0`"):
            model.save_pretrained(folder)
    dist.barrier()


def test_a_save_that_fails_or_comes_from_one_rank_hangs_nobody(pool, tmp_path):
    (tmp_path / "file").touch()
    pool.run(2, save_wrongly, tmp_path)
