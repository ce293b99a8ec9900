"""A tiny Llama, and what it says according to transformers."""

import os

import safetensors.torch
import torch
import transformers

PROMPT = [3, 14, 15, 9, 26]
LENGTH = 6


def llama(seed):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=128,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        initializer_range=0.2,
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config)


def save(model):
    model.config.architectures = ["LlamaForCausalLM"]
    model.config.save_pretrained("model")
    safetensors.torch.save_file(model.state_dict(), "model/model.safetensors")
    return os.path.abspath("model")


@torch.no_grad()
def continuation(model):
    tokens = list(PROMPT)
    for _ in range(LENGTH):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(PROMPT) :]
