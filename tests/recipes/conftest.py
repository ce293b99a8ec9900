import json

import pytest

WORDS = ["<end>", "<unknown>", "say", "please", "now", "0", "1", "2"]


def tokens_of(text):
    return [WORDS.index(word) for word in text.split()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def lines_of(path, having):
    return [line for line in map(json.loads, path.read_text().splitlines()) if having in line]


def save_tiny_model(folder, width=16):
    """A random two-layer Llama with tied embeddings and a vocabulary of `WORDS`."""
    import tokenizers
    import torch
    import transformers

    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=width,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=32,
        initializer_range=0.2,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture
def prompt_file(tmp_path):
    """Sixteen prompts of different lengths, all with the answer 2."""
    prompts = [f"{'please ' * before}say{' now' * after}" for before in range(4) for after in range(4)]
    return write_rows(tmp_path / "prompts.jsonl", [{"prompt": prompt, "answer": 2} for prompt in prompts])
