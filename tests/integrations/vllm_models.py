"""Tiny models, what they say according to transformers, and FSDP2 ranks to hold them."""

import multiprocessing
import os
import tempfile

import tokenizers
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

PROMPT = [3, 14, 15, 9, 26]
LENGTH = 6
SIZES = {
    "vocab_size": 100,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "eos_token_id": None,
}


def llama(seed, **changes):
    return _random(transformers.LlamaForCausalLM, transformers.LlamaConfig(**SIZES | changes), seed)


def tied_llama(seed, **changes):
    return llama(seed, tie_word_embeddings=True, attention_bias=True, **changes)


def mixtral(seed):
    config = transformers.MixtralConfig(**SIZES, num_local_experts=4)
    return _random(transformers.MixtralForCausalLM, config, seed)


def _random(kind, config, seed):
    torch.manual_seed(seed)
    model = kind(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # or all seeds would share their norms and biases
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def with_adapter(model, seed, rank=4):
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def save(model, folder="model"):
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(word): word for word in range(100)}, "0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    return os.path.abspath(folder)


@torch.no_grad()
def greedy(model, prompt=PROMPT, length=LENGTH):
    """The tokens of its continuation, and their log-probabilities."""
    tokens, log_probs = list(prompt), []
    for _ in range(length):
        best = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1).max(-1)
        tokens.append(int(best.indices))
        log_probs.append(float(best.values))
    return tokens[len(prompt) :], log_probs


def continuation(model):
    return greedy(model)[0]


def sharded(model):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.modules():
        if isinstance(layer, transformers.modeling_layers.GradientCheckpointingLayer):
            fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def on_ranks(count, task, prepare=tuple):
    """Runs task(rank, *prepare()) in forks that share a process group, and returns their exit codes."""

    def run(rank, store):
        torch.set_num_threads(1)
        prepared = prepare()
        dist.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=count)
        task(rank, *prepared)

    with tempfile.TemporaryDirectory() as store:
        ranks = [
            multiprocessing.get_context("fork").Process(target=run, args=(r, store)) for r in range(count)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    return [rank.exitcode for rank in ranks]
