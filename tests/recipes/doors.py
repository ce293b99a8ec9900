"""A task that a tiny model learns through any way in: to open door 2, which has the prize."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys

from recipes.conftest import lines_of, write_rows
from recipes.interactions import USERS_CODE, call
from scripted import END, chat_tokenizer

DOORS = USERS_CODE / "doors.py"
SETTINGS = "--steps=6 --prompts=2 --group=8 --held-out=2 --lr=0.02 --checkpoint-every=0 --dtype=float32"


def save_door_model(folder, tool="open_door"):
    """Each of its replies is one token: "Done.", or less often a whole call for door 1 or 2."""
    import tokenizers
    import torch
    import transformers

    chat = chat_tokenizer("qwen2_5")
    spell = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    replies = [spell(text)[0][0] for text in ("Done.", call(tool, door=1), call(tool, door=2))]
    inner = json.loads(chat.backend_tokenizer.to_str())
    inner["model"]["vocab"] = chat.get_vocab() | {word: len(chat) + at for at, word in enumerate(replies)}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(inner)),
        eos_token=END,
        chat_template=chat.chat_template,
    )
    tokenizer.save_pretrained(folder)

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=8192, eos_token_id=tokenizer.eos_token_id, **sizes
    )
    model, replies = transformers.LlamaForCausalLM(config), tokenizer.convert_tokens_to_ids(replies)
    with torch.no_grad():  # a reply follows any other token, and the end follows a reply
        embeddings, head = model.model.embed_tokens.weight.zero_(), model.lm_head.weight.zero_()
        embeddings[:, 0] = 100
        embeddings[replies] = 100 * torch.eye(16)[1]
        head[replies, 0] = torch.tensor([5.2, 5.0, 5.0])
        head[tokenizer.eos_token_id, 1] = 5
    model.save_pretrained(folder)
    return folder


def arguments(folder, *flags, tool="open_door", has_rows=True):
    """Of `shoal`."""
    model = save_door_model(folder / "model", tool)
    rows = write_rows(folder / "rows.jsonl", [{"prompt": f"Game {at}.", "prize": 2} for at in range(16)])
    files = f"--model={model}", f"--out={folder / 'out'}", *[f"--data={rows}"] * has_rows
    return ["grpo", *files, *SETTINGS.split(), *flags]


def train(folder, *flags, python=sys.executable, code=0, **task):
    """Gives what it printed."""
    command = [python, "-m", "shoal", *arguments(folder, *flags, **task)]
    ran = subprocess.run(command, cwd=folder, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    print(ran.stdout)
    assert ran.returncode == code
    return ran.stdout


def assert_learnt(folder):
    steps = lines_of(folder / "out/metrics.jsonl", "reward")
    assert [step["episode_failures"] for step in steps] == [0] * 6
    assert steps[0]["gradient_norm"] > 0
    held_out = [line["held_out"] for line in lines_of(folder / "out/metrics.jsonl", "held_out")]
    assert (held_out[0], held_out[-1]) == (0, 1)  # from "Done." to door 2


@contextlib.contextmanager
def serving(python, kind, sessions):
    """Gives the URL of an OpenEnv server, once that answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, descriptor = listener.getsockname(), listener.fileno()
        command = [python, USERS_CODE / "door_server.py", kind, str(sessions), str(descriptor)]
        server = subprocess.Popen(command, pass_fds=[descriptor])
    try:
        with contextlib.closing(http.client.HTTPConnection(*address)) as connection:
            connection.request("GET", "/health")
            assert connection.getresponse().status == 200
        yield f"http://127.0.0.1:{address[1]}"
    finally:
        server.kill()
        server.wait()
