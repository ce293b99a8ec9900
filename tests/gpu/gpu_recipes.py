"""The recipes as commands, with a model and prompts that need no download. The benchmark uses them too."""

import json
import os
import subprocess
import sys

WORDS = ["<end>", "<unknown>", "say", "please", "now", "0", "1", "2"]
ANSWER = "2"


def says_the_answer(completions, **_):
    """Twice. The built-in rewards would need more packages."""
    return [min(text.split().count(ANSWER), 2) / 2 for text in completions]


def save_task(folder, width=128, layers=2):
    """Returns the flags that name it: a random model, and prompts to all of which it should say `ANSWER`.

    Its attention has the usual head size, and grouped queries, so it takes the kernels that real models do.
    """
    import tokenizers
    import torch
    import transformers

    model, prompts = folder / "start", folder / "prompts.jsonl"
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(model)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 128,
        max_position_embeddings=256,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(model)

    texts = [f"{'please ' * before}say{' now' * after}" for before in range(8) for after in range(4)]
    prompts.write_text("".join(json.dumps({"prompt": text, "answer": ANSWER}) + "\n" for text in texts))
    return f"--model={model}", f"--data={prompts}", f"--reward={__file__}:says_the_answer"


def run_recipe(name, out, *flags):
    """Returns what it printed, which is also passed on as it comes, in case it hangs."""
    command = [sys.executable, "-u", "-m", "shoal", name, f"--out={out}", *flags]
    variables = os.environ | {"HF_HUB_OFFLINE": "1"}
    lines = []
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            for line in process.stdout:
                lines.append(line)
                print(line, end="", flush=True)
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        raise RuntimeError(f"shoal {name} ended with status {process.returncode}")
    return "".join(lines)


def figures(out, name):
    """A metric's values, by step."""
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[name] for line in lines if name in line}
