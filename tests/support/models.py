"""Small models with a batch for each. Batch, length and width coincide where they can."""

import torch
from torch import nn
from transformers import (
    BertConfig,
    BertForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
    ViTConfig,
    ViTForImageClassification,
)

WIDTH = 8  # the examples and tokens of a batch too
LAYERS = {
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


class Composed(nn.Module):
    """A model made of named layers or tensors, and a function of itself and the input."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if torch.is_tensor(part) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def shaken(model):
    """Move the weights off their initial ones and zeros, which would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.03)
    return model


def mlp():
    torch.manual_seed(0)
    layers = nn.Linear(8, 8), nn.Tanh(), nn.LayerNorm(8), nn.Linear(8, 5)
    return shaken(nn.Sequential(*layers)), torch.randn(8, 8), torch.randint(5, (8,))


def convnet():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(inplace=True)),
        nn.Sequential(nn.Conv2d(8, 24, 3, stride=2), nn.GroupNorm(4, 24), nn.Tanh()),
        nn.Flatten(),
        nn.Linear(216, 5),
    )
    return shaken(model), torch.randn(8, 3, 8, 8), torch.randint(5, (8,))


def tokens(examples=8, length=8, vocabulary=41):
    x, y = torch.randint(vocabulary, (2, examples, length))
    x[:, 1] = x[:, 0]  # a repeated token
    x[::2, -2:], y[::2, -2:] = 0, -100  # padding
    return x, y


def gpt2(length=8):
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=41,
        n_positions=64,
        n_embd=32,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
    return shaken(GPT2LMHeadModel(config)), *tokens(length=length)


def llama(length=8, layers=2, tied=True):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=41,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=tied,
        pad_token_id=0,
        use_cache=False,
    )
    return shaken(LlamaForCausalLM(config)), *tokens(length=length)


def bert():
    torch.manual_seed(0)
    config = BertConfig(vocab_size=41, max_position_embeddings=16, **LAYERS, **NO_DROPOUT)
    return shaken(BertForMaskedLM(config)), *tokens()


def vit():
    torch.manual_seed(0)
    config = ViTConfig(image_size=(14, 2), patch_size=2, num_labels=WIDTH, **LAYERS, **NO_DROPOUT)
    return shaken(ViTForImageClassification(config)), torch.randn(8, 3, 14, 2), torch.arange(8)


def t5(**options):
    torch.manual_seed(0)
    sizes = {"d_model": WIDTH, "d_kv": 4, "d_ff": 48, "num_layers": 2, "num_heads": 2}
    config = T5Config(vocab_size=41, dropout_rate=0.0, use_cache=False, **sizes, **options)
    return shaken(T5ForConditionalGeneration(config)), *tokens()


def mixtral(experts_implementation="grouped_mm", experts=4):
    torch.manual_seed(0)
    config = MixtralConfig(
        vocab_size=41,
        num_key_value_heads=1,
        num_local_experts=experts,
        use_cache=False,
        experts_implementation=experts_implementation,
        **LAYERS,
    )
    return shaken(MixtralForCausalLM(config)), *tokens()


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.main = nn.Sequential(
            nn.Conv2d(before, after, 3, stride=2, padding=1, bias=False),
            nn.GroupNorm(2, after),
            nn.SiLU(inplace=True),
            nn.Conv2d(after, after, 3, padding=1, bias=False),
            nn.GroupNorm(2, after),
        )
        self.shortcut = nn.Conv2d(before, after, 1, stride=2)

    def forward(self, x):
        output = self.main(x)
        output += self.shortcut(x)
        return output.relu_()


def resnet():
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU(inplace=True)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 8)
    model = nn.Sequential(*stem, Residual(8, 8), Residual(8, 8), *head)
    return shaken(model), torch.randn(8, 3, 8, 8), torch.arange(8)
