"""The tokens that the model reads, for prompts in and out of a chat template."""

from dataclasses import replace

import pytest
import tokenizers
import transformers

from shoal.recipes import BadInput
from shoal.recipes.grpo import Options
from shoal.recipes.grpo._data.encoder import Encoder
from shoal.recipes.grpo._data.problem import Problem
from shoal.recipes.grpo._model.pretrained import Pretrained

TURNS = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TEMPLATES = {
    "turns": TURNS,
    "a BOS": "{{ bos_token }}" + TURNS,
    "tools": "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}" + TURNS,
    "plain words": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}"
        "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% elif m.role == 'assistant' %}{{ m.content }}{% endif %}{% endfor %}"
    ),
}
ASKED = [{"role": "user", "content": "Why?"}]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Has a tokenizer of bytes that adds a BOS."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    of_bytes = tokenizers.Tokenizer(tokenizers.models.BPE({one: at for at, one in enumerate(alphabet)}, []))
    of_bytes.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    of_bytes.decoder = tokenizers.decoders.ByteLevel()
    of_bytes.add_special_tokens(["<s>", "<|start|>", "<|end|>"])
    of_bytes.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 256)]
    )
    folder = tmp_path_factory.mktemp("tokenizer")
    transformers.PreTrainedTokenizerFast(tokenizer_object=of_bytes, bos_token="<s>").save_pretrained(folder)
    return Pretrained("bytes", folder)


@pytest.fixture
def seen(start):
    def seen(template, prompt, chat=True, **beside):
        encoder = Encoder(start, Options(chat=chat))
        encoder.tokenizer.chat_template = TEMPLATES.get(template)
        text = encoder.tokenizer.decode(list(encoder.encoded(Problem(prompt, None, **beside)).tokens))
        return text + " (without tools)" * encoder.drops_tools

    return seen


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize(
    ("template", "rendered"),
    [
        ("turns", "<|start|>user\nWhy?<|end|><|start|>assistant\n"),
        ("a BOS", "<s><|start|>user\nWhy?<|end|><|start|>assistant\n"),
        ("plain words", "<s>[INST] Why? [/INST]"),
    ],
)
def test_the_template_and_its_bos_are_applied_once(seen, template, rendered, chat):
    in_a_message = [{"role": "user", "content": rendered}]
    for prompt in ASKED, rendered, rendered.removeprefix("<s>"), in_a_message:
        assert seen(template, prompt, chat) == rendered
    assert seen(template, "Why?", chat) == (rendered if chat else "<s>Why?")
    assert seen(template, rendered + "<think>", chat) == rendered + "<think>"


def test_a_bos_that_the_text_has_is_not_doubled(seen):
    assert seen(None, "<s>Why?") == seen("a BOS", "<s>Why?", chat=False) == "<s>Why?"
    assert seen("a BOS", "<s>Why?") == seen("a BOS", "Why?")


def test_a_question_about_the_templates_tokens_is_still_a_question(seen):
    assert seen("turns", "What is <|end|>?").startswith("<|start|>user\nWhat is")


def test_another_models_template_is_not_wrapped(seen):
    foreign = "<|im_start|>user\nWhy?<|im_end|>"
    for prompt in foreign, [{"role": "user", "content": foreign}]:
        with pytest.raises(BadInput, match=r"not in that of bytes.*--no-chat"):
            seen("turns", prompt)
        assert seen("turns", prompt, chat=False) == "<s>" + foreign


def test_a_last_message_of_the_assistant_is_continued(seen):
    assert seen("turns", [*ASKED, {"role": "assistant", "content": "As"}]).endswith("assistant\nAs")


def test_a_system_message_reaches_the_model_with_any_template(seen):
    assert seen("turns", "Why?", system="Be brief.").startswith(
        "<|start|>system\nBe brief.<|end|><|start|>user"
    )
    assert seen("plain words", ASKED, system="Be brief.") == "<s>[INST] Be brief.\n\nWhy? [/INST]"
    assert seen(None, "Why?", system="Be brief.") == "<s>Be brief.\n\nWhy?"
    with pytest.raises(BadInput, match="without the system message"):
        seen("plain words", "[INST] Why? [/INST]", system="Be brief.")


def test_a_rendered_message_among_others_is_not_wrapped_again(seen):
    rendered = {"role": "user", "content": seen("turns", ASKED)}
    with pytest.raises(BadInput, match="would be put in it again"):
        seen("turns", [{"role": "system", "content": "Be brief."}, rendered])


def test_a_message_that_the_template_passes_over_is_noticed(seen):
    with pytest.raises(BadInput, match="leaves out a message with the role 'developer'"):
        seen("plain words", [{"role": "developer", "content": "Be brief."}, *ASKED])


def test_tools_are_shown_or_known_not_to_be(seen):
    tools = [{"name": "add"}]
    assert seen("tools", ASKED, tools=tools) == '{"name": "add"}' + seen("tools", ASKED)
    assert seen("turns", ASKED, tools=tools).endswith("(without tools)")


def test_a_token_that_the_model_has_no_embedding_for_is_named(start):
    encoder = Encoder(replace(start, vocabulary=258), Options())
    assert encoder.encoded(Problem("<|start|>", None)).tokens
    with pytest.raises(BadInput, match=r"'<\|end\|>' is in the tokenizer of bytes, but has no embedding"):
        encoder.encoded(Problem("Why?<|end|>", None))
