"""All that can be found out and checked before any worker starts."""

from dataclasses import dataclass, replace

from shoal.recipes import BadInput
from shoal.recipes._needs import require_device
from shoal.recipes._output import Output
from shoal.recipes._wandb import require_login
from shoal.recipes.grpo._data.encoder import Encoder
from shoal.recipes.grpo._data.prompt_file import PromptFile
from shoal.recipes.grpo._data.tasks import Task, built_in_task, game, task_of
from shoal.recipes.grpo._interaction.survey import survey
from shoal.recipes.grpo._model import checks, pretrained
from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._reporting.preview import preview
from shoal.recipes.grpo._training import checkpoint
from shoal.recipes.grpo._training.teacher import check_teacher


@dataclass(frozen=True)
class Plan:
    start: Pretrained
    task: Task
    teacher: Pretrained | None
    options: Options  # with what the model settles


def make_plan(options: Options, file: PromptFile | None, held_out: PromptFile | None, output: Output) -> Plan:
    if resumed := output.resumed():
        checkpoint.read_index(resumed.folder)
    name = pretrained.noted_in(resumed.folder) if resumed else options.model
    start = checks.checked(pretrained.find(name))
    options = checks.with_adapters_rank(options, start)

    found = survey(options, file.problems[0] if file else game(0, options))
    encoder = Encoder(start, options, found.tools)
    encoded = encoder.encoded
    task = task_of(file, options, encoded, held_out) if file else built_in_task(options, encoded)
    if options.chat_template_kwargs and not encoder.used_template:
        raise BadInput(
            "--chat-template-kwargs is given, but no prompt is put in the chat template. See --chat"
        )
    output.latest(task.digest)
    start = replace(start, longest_sequence=encoder.longest_sequence(task.longest_prompt))

    teacher = None
    if options.teacher:
        teacher = checks.checked(pretrained.find(options.teacher))
        teacher = replace(teacher, longest_sequence=start.longest_sequence)
        check_teacher(teacher, start)
    require_device(options.device)
    if options.wandb:
        require_login()
    preview(start, task, file, encoder, options, found.observation)
    return Plan(start, task, teacher, options)
