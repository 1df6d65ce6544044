"""A tiny chat model in a folder, and records for it."""

import random

import torch
import transformers
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

from tests.support import models
from tests.support.jobs import WORDS

TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} : {% if turn.role == 'assistant' %}"
    "{% generation %}{{ turn.content }} </s> {% endgeneration %}"
    "{% else %}{{ turn.content }} </s> {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant : {% endif %}"
)


def save_model(folder, vocabulary=None, **options):
    """Its layers are as wide as a block of quantized weights."""
    words = Tokenizer(WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=vocabulary or len(WORDS),
        hidden_size=64,
        intermediate_size=64,
        num_attention_heads=2,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
        **{"num_hidden_layers": 1} | options,
    )
    models.shaken(transformers.LlamaForCausalLM(config)).save_pretrained(folder)
    return str(folder)


def _turns(count):
    """Return for each record a question and two answers, of unequal lengths."""
    numbers = random.Random(0)

    def turn(role):
        return {
            "role": role,
            "content": " ".join(numbers.choices(WORDS[6:], k=numbers.randint(1, 6))),
        }

    return [(turn("user"), turn("assistant"), turn("assistant")) for _ in range(count)]


def _with_people(rows):
    from datasets import Dataset

    return Dataset.from_list([row | {"patient": f"p{n**2 % 23}"} for n, row in enumerate(rows)])


def chats(count=24):
    return _with_people({"messages": [asked, answer]} for asked, answer, _ in _turns(count))


def pairs(count=24):
    return _with_people(
        {"prompt": [q], "chosen": [a], "rejected": [b]} for q, a, b in _turns(count)
    )
