"""What a run shows before it starts, so that its user sees what it will train on."""

import textwrap
from dataclasses import replace

from shoal.recipes import BadInput
from shoal.recipes._console import say
from shoal.recipes.grpo._data.encoder import Encoder
from shoal.recipes.grpo._data.prompt_file import PromptFile
from shoal.recipes.grpo._data.tasks import Task
from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._options import Options

_LONGEST_SHOWN = 3000  # characters of a prompt


def preview(
    start: Pretrained,
    task: Task,
    file: PromptFile | None,
    encoder: Encoder,
    options: Options,
    observation: str = "",
) -> None:
    """`observation` is what an environment says to the first row."""
    model = f"the adapters in {start.name}" if start.adapter else start.name
    counts = f"{len(task.train)} prompts, and {len(task.held_out)} held out"
    if task.held_out_name:
        counts += f" from {task.held_out_name}"
    say(f"Training {model} on {task.name} ({counts}) with {options.algo}")
    if options.teacher:
        say(f"Its teacher is {options.teacher}, with {' + '.join(options.rewards) or 'no reward'} beside it")
    if options.system_prompt and (
        own := sum(one.system != options.system_prompt for one in task.train + task.held_out)
    ):
        say(f"{own:,} of the prompts keep their own system message in place of --system-prompt")
    first = task.first
    if options.agent:
        say(f"The agent {options.agent} writes the prompts. Its first row: {_shortened(str(first.row), 500)}")
        return
    if file:
        _show_columns(file, encoder.drops_tools, options)
    if options.is_interactive:
        names = {tool["function"]["name"]: None for one in task.train for tool in one.tools or ()}
        say(f"Tools: {', '.join(names) or 'none'}")
    if observation:
        try:
            first = encoder.encoded(replace(first, prompt=first.opening(observation), system=None))
        except BadInput as error:
            raise BadInput(f"with what the environment says to {first.place}, {error}") from None
    text = encoder.tokenizer.decode(list(first.tokens), clean_up_tokenization_spaces=False)
    say(f"The first prompt, as the model sees it ({len(first.tokens)} tokens):")
    say(textwrap.indent(_shortened(text, _LONGEST_SHOWN), "  | ", lambda _: True))
    if options.built_in_rewards:
        say(f"Its answer: {_shortened(' or '.join(first.accepted), 200)}")


def _show_columns(file: PromptFile, drops_tools: bool, options: Options) -> None:
    unshown = [name for name, use in file.taken.items() if use == "tools" and drops_tools]
    taken = [f"{name} ({use})" for name, use in file.taken.items() if name not in unshown]
    why = (
        "the model is shown the tools that can be run"
        if options.is_interactive
        else "no chat template shows them to the model"
    )
    left = [f"{name} ({why})" for name in unshown] + file.left
    taker = (
        " to the environment" if options.environment else " to the reward" * bool(options.reward_functions)
    )
    say(f"Columns taken: {', '.join(taken) or 'none'}")
    say(f"Columns left{taker}: {', '.join(left) or 'none'}")


def _shortened(text: str, longest: int) -> str:
    if len(text) <= longest:
        return text
    return f"{text[: longest // 2]} [{len(text) - longest} more characters] {text[-longest // 2 :]}"
