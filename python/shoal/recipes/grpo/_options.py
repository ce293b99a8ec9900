"""Every setting of a GRPO run. The command line and the config file's keys follow from this dataclass."""

from collections.abc import Sequence
from dataclasses import Field, dataclass
from pathlib import Path
from typing import Any, Literal

from shoal.recipes import BadInput
from shoal.recipes._options import Settings, about, option, several

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUILT_IN_REWARDS = ("exact", "math")
# Runs from before `leave_column` did not read these, and go on without them.
ONCE_UNREAD = (
    *("system", "system_prompt", "tools", "context", "passage", "choices", "options"),
    *("a", "option_a", "choice_a", "option_0", "choice_0", "option_1", "choice_1"),
    *("final_answer", "expected_answer", "images", "image"),
)
_CALCULATOR_DEFAULTS = {
    "held_out": 60,
    "steps": 30,
    "prompts": 8,
    "group": 4,
    "max_new_tokens": 96,
    "temperature": 0.6,
    "lr": 1e-5,
    "max_turns": 2,
}
_CALCULATOR = f"{Path(__file__).parent / '_data/calculator.py'}:calculator"
_URLS = "http://", "https://", "ws://", "wss://"


def _names_code(reference: str) -> bool:
    file, _, name = reference.rpartition(":")
    return file.endswith(".py") and name.isidentifier()


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    """The defaults suit two CPU cores."""

    model: str | None = option(
        None,
        f"Hugging Face id or folder of a causal model, or of LoRA adapters (default: {DEFAULT_MODEL})",
        metavar="ID_OR_FOLDER",
    )
    data: Path | None = option(
        None, "prompts in jsonl, json, csv or parquet (default: a built-in task)", metavar="FILE", free=True
    )
    task: Literal["look-up", "calculator"] = option(
        "look-up", "the built-in task; calculator has a tool, and defaults of its own", formerly="look-up"
    )
    tools: str | Sequence[str] | None = option(
        None,
        "a typed function that the model may call, or a list of them; may be repeated",
        metavar="FILE.py:NAME",
        is_code=True,
    )
    environment: str | None = option(
        None,
        "a class with reset() and tools, as TRL takes it, or the URL of an OpenEnv server",
        metavar="FILE.py:NAME",
        is_code=True,
    )
    agent: str | None = option(
        None,
        "a function (row, base_url, api_key) that talks to the model by OpenAI's API, and returns the reward",
        metavar="FILE.py:NAME",
        is_code=True,
    )
    eval_data: Path | None = option(
        None, "held-out prompts (default: some of those in --data)", metavar="FILE", free=True
    )
    prompt_key: str | None = option(None, "the prompts' column (default: a usual name)", metavar="NAME")
    answer_key: str | None = option(None, "the answers' column (default: a usual name)", metavar="NAME")
    leave_column: str | Sequence[str] | None = option(
        None,
        "a column to keep out of prompts; may be repeated",
        metavar="NAME",
        free=True,
        formerly=ONCE_UNREAD,
    )
    skip_bad_rows: bool = option(
        False, "list the rows that cannot be used, and go on without them", free=True
    )
    chat: bool = option(False, "put text prompts in the model's chat template, if any", with_data=True)
    system_prompt: str | None = option(None, "the system message of prompts that have none", metavar="TEXT")
    chat_template_kwargs: dict[str, Any] | None = option(
        None, """the chat template's arguments, such as '{"enable_thinking": false}'""", metavar="JSON"
    )
    held_out: int | None = option(
        100,
        "prompts that only measure the model (default: 100; 16 with --data; all of --eval-data)",
        with_data=16,
        least=1,
        varies=True,
    )

    teacher: str | None = option(
        None, "a model with the same vocabulary to distil from, on policy", metavar="ID_OR_FOLDER"
    )
    teacher_weight: float = option(1.0, "weight of the divergence from it", above=0)
    reward: str | Sequence[str] | None = option(
        "exact",
        "exact, math, or a function with TRL's or verl's signature; if repeated, they add up "
        "(default: exact; none with --teacher, --environment or --agent)",
        metavar="FILE.py:NAME",
        is_code=True,
        varies=True,
    )
    reward_weight: float | Sequence[float] | None = option(None, "one for each --reward (default: 1)")
    reward_timeout: float = option(30.0, "seconds for one call of it", metavar="SECONDS", above=0, free=True)

    algo: Literal["grpo", "dr-grpo", "dapo", "gspo", "cispo"] = option("grpo", "the variant of the loss")
    steps: int = option(20, "batches to sample and learn from", with_data=6, least=1, free=True)
    prompts: int = option(4, "prompts in a step", with_data=10, least=1)
    group: int = option(8, "completions sampled for each prompt", with_data=4, least=2)
    max_new_tokens: int = option(
        2,
        "longest completion, in tokens, with all its turns and tool results "
        "(default: 2; 256 with --data; 1024 with --tools, --environment or --agent)",
        with_data=256,
        least=1,
        free=True,
        varies=True,
    )
    max_turns: int | None = option(None, "most replies in an episode (default: no limit)", least=1, free=True)
    max_context: int | None = option(
        None,
        "most tokens that the model reads at once (default: what the prompts need; "
        "8192 or more with --environment or --agent, if the model takes that)",
        least=2,
        free=True,
    )
    tool_timeout: float = option(
        30.0, "seconds for one call of a tool", metavar="SECONDS", above=0, free=True
    )
    episode_timeout: float = option(
        600.0, "seconds for an episode, less its waits for the model", metavar="SECONDS", above=0, free=True
    )
    temperature: float = option(1.0, "sampling temperature in training", above=0, free=True)
    top_p: float = option(
        1.0, "sample from the likeliest tokens that add up to this", above=0, most=1, free=True
    )
    mask_truncated: bool = option(False, "leave completions that were cut off out of the loss")
    resample: int = option(
        0,
        "times that a step may draw new prompts for groups of equal rewards (default: 0; 3 for dapo)",
        least=0,
        free=True,
        formerly=0,
        varies=True,
    )
    updates: int = option(
        1,
        "passes over a step's batch, each one update (default: 1; 2 for dapo, gspo and cispo)",
        least=1,
        varies=True,
    )
    lr: float = option(2e-5, "Adam's learning rate", with_data=1e-6, metavar="RATE", above=0, free=True)
    warmup: int = option(0, "steps over which the rate rises to --lr", metavar="STEPS", least=0, free=True)
    schedule: Literal["constant", "linear", "cosine"] = option(
        "constant", "how the rate then falls, toward 0 at --steps", free=True
    )
    weight_decay: float = option(0.0, "AdamW's decay of matrices", least=0, free=True)
    kl: float = option(0.0, "weight of the KL divergence from the starting model", least=0, free=True)
    clip_low: float | None = option(
        None, "how far a ratio may fall (default: the variant's)", above=0, most=1
    )
    clip_high: float | None = option(None, "how far a ratio may rise (default: the variant's)", above=0)
    lora: int | None = option(None, "train LoRA adapters of this rank only", metavar="RANK", least=1)
    lora_alpha: int | None = option(
        None, "scales adapters by this over their rank (default: twice it)", least=1
    )
    lora_targets: str | Sequence[str] | None = option(
        None, "layers to adapt, as q_proj,v_proj (default: all linear ones but the head)", metavar="NAMES"
    )
    merge: bool = option(False, "save a whole model, with the adapters merged into it", free=True)
    save_dtype: Literal["float32", "bfloat16"] = option("float32", "of the saved model", free=True)
    staleness: int = option(0, "steps that sampling may run ahead of training", least=0, free=True)
    seed: int = option(
        0, "decides the held-out prompts, the order of the rest and the samples", least=0, most=2**32 - 1
    )
    push: bool = option(True, "send the samplers new weights after each step; --no-push is a control")

    trainers: int = option(1, "trainer workers", least=1, free=True)
    samplers: int = option(1, "sampler workers", least=1, free=True)
    reward_workers: int = option(1, "reward workers", least=1, free=True)
    tool_workers: int = option(2, "workers for tools, environments or agents", least=1, free=True)
    episode_workers: int = option(1, "workers that play episodes, thousands each", least=1, free=True)
    hosts: int | None = option(
        None, "hosts to spread each role over (default: as few as fit)", least=1, free=True
    )
    device: Literal["cpu", "cuda"] = option("cpu", "cuda gives each model's worker a GPU", free=True)
    dtype: Literal["auto", "bfloat16", "float32"] = option(
        "auto", "what models compute in; auto is bfloat16 where the processor has it", free=True
    )
    colocate: bool = option(False, "put the samplers on the trainers' hosts and GPUs", free=True)
    fsdp: bool = option(False, "shard the model over the trainers with FSDP2", free=True)
    sampler: Literal["auto", "transformers", "vllm"] | None = option(
        None,
        "what writes completions (default: auto, which on a GPU is vLLM if that is installed)",
        free=True,
        formerly="transformers",
    )
    tensor_parallel: int = option(1, "workers that each vLLM sampler is cut over", least=1, free=True)
    sampler_tokens: int | None = option(
        None, "most tokens in a transformers sampler's cache (default: by its memory)", least=1, free=True
    )
    micro_batch_tokens: int | None = option(
        None, "tokens in a trainer's forward pass (default: by the free memory)", least=1, free=True
    )
    vllm_memory: float | None = option(
        None, "vLLM's share of its GPU (default: 0.85; less with --colocate)", above=0, most=1, free=True
    )

    eval_every: int = option(
        0, "steps between held-out scores; 0 for the start, checkpoints and the end", least=0, free=True
    )
    checkpoint_every: int = option(100, "steps between checkpoints; 0 for SIGTERM only", least=0, free=True)
    wandb: str | None = option(None, "log to this project in Weights & Biases", metavar="PROJECT", free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        saved = self._saved()
        if saved and "dtype" not in saved and (self.dtype, self.device) == ("auto", "cpu"):
            object.__setattr__(self, "dtype", "float32")  # as CPUs computed before the option
        for reward in self.reward_functions:
            if not _names_code(reward):
                raise BadInput(f"--reward must be exact, math or FILE.py:FUNCTION, not {reward!r}")
        self._check_interaction()
        if self.data and self.task != "look-up":
            raise BadInput(f"--task {self.task} has prompts of its own. Leave out --task or --data")
        if self.eval_data and self.data is None:
            raise BadInput("--eval-data needs --data, the prompts to train on")
        if self.held_out is None and not self.eval_data:
            raise BadInput("--held-out must be a whole number, unless there is --eval-data")
        if not (self.has_reward or self.teacher):
            raise BadInput("there is nothing to learn from. Give --reward or --teacher")
        if self.resample and not self.has_reward:
            raise BadInput("--resample replaces groups of equal rewards, and needs --reward")
        if len(self.reward_weights) != len(self.rewards):
            counts = f"{len(self.reward_weights)} weights for {len(self.rewards)} rewards"
            raise BadInput(f"give one --reward-weight for each --reward, or none; there are {counts}")
        if self.data is None and (self.prompt_key or self.answer_key):
            raise BadInput("--prompt-key and --answer-key name columns of --data, which is not given")
        if self.colocate and self.samplers * self.tensor_parallel > self.trainers:
            flags = "--samplers or --tensor-parallel" if self.tensor_parallel > 1 else "--samplers"
            raise BadInput(f"--colocate puts each sampler's worker beside a trainer. Lower {flags}")
        if self.tensor_parallel > 1 and self.sampler == "transformers":
            raise BadInput("--tensor-parallel needs --sampler vllm")

    def _check_interaction(self) -> None:
        for name, reference in self.named_code:
            if not _names_code(reference):
                forms = "FILE.py:NAME" + " or a URL, such as http://localhost:8000" * (name == "environment")
                raise BadInput(f"--{name} must be {forms}, not {reference!r}")
        if self.agent and (self.tools or self.environment):
            raise BadInput("an --agent runs its own tools. Leave out --tools and --environment")
        if self.agent and self.system_prompt:
            raise BadInput("an --agent writes its own messages. Leave out --system-prompt")
        if self.task != "look-up" and self.plays_rows:
            raise BadInput(f"--task {self.task} has its own tool. Leave it out, and give --data")
        if (self.agent or self.tools) and not (self.data or self.environment or self.task != "look-up"):
            raise BadInput(f"{'--agent' if self.agent else '--tools'} needs --data, the rows to train on")
        if self.is_interactive and not self.chat:
            raise BadInput("tools and agents need the chat template. Leave out --no-chat")

    @property
    def is_interactive(self) -> bool:
        """Whether an episode may have more than one turn."""
        return bool(self.tool_functions) or self.plays_rows

    @property
    def plays_rows(self) -> bool:
        """Whether an environment or an agent is given each row, and may add to its prompt and reward it."""
        return bool(self.environment or self.agent)

    @property
    def has_reward(self) -> bool:
        return bool(self.rewards) or self.plays_rows

    @property
    def calls_tools(self) -> bool:
        """Whether Shoal runs the model's calls, and so can count them."""
        return self.is_interactive and not self.agent

    @property
    def is_exact(self) -> bool:
        """Whether the samplers' batches, and so their rounding, must not depend on timing.

        A GPU's kernels are not repeatable anyway.
        """
        return not self.staleness and self.device == "cpu"

    @property
    def server(self) -> str | None:
        """The URL of an OpenEnv server."""
        return self.environment if str(self.environment).startswith(_URLS) else None

    @property
    def tool_functions(self) -> list[str]:
        given: list[str] = several(self.tools)
        return [_CALCULATOR] * (self.task == "calculator") + given

    @property
    def named_code(self) -> list[tuple[str, str]]:
        """All that runs in the tool pool: the option, and its FILE.py:NAME."""
        others = {"environment": None if self.server else self.environment, "agent": self.agent}
        return [("tools", one) for one in self.tool_functions] + [(k, v) for k, v in others.items() if v]

    @property
    def needs_vllm(self) -> bool:
        return self.sampler == "vllm" or self.tensor_parallel > 1

    @property
    def takes_turns(self) -> bool:
        """Whether samplers and trainers share their devices, and never compute at once."""
        return self.colocate and not self.staleness

    def hosts_for(self, workers: int) -> int | None:
        """How many a role is spread over. One with fewer workers than `--hosts` gets a host for each."""
        return self.hosts and min(self.hosts, workers)

    def _default(self, setting: Field[Any]) -> object:
        match setting.name:
            case "held_out" if self.eval_data:
                return None
            case "reward" if self.teacher or self.plays_rows:
                return None
            case "resample" if self.algo == "dapo" and not self.teacher:
                return 3
            case "updates" if self.algo in ("dapo", "gspo", "cispo"):
                return 2  # they differ in how they clip, and the first update's ratios are all 1
            case name if name in _CALCULATOR_DEFAULTS and self.task == "calculator":
                return _CALCULATOR_DEFAULTS[name]
            case "max_new_tokens" if self.is_interactive:
                return 1024
            case "chat" if self.is_interactive:
                return True
        return about(setting).with_data if self.plays_rows else super()._default(setting)

    @property
    def lora_layers(self) -> list[str]:
        """Empty for peft's `all-linear`."""
        given: list[str] = several(self.lora_targets)
        names = [name for one in given for name in one.replace(",", " ").split()]
        return [] if names == ["all-linear"] else names

    @property
    def rewards(self) -> list[str]:
        return several(self.reward)

    @property
    def built_in_rewards(self) -> list[str]:
        return [reward for reward in self.rewards if reward in BUILT_IN_REWARDS]

    @property
    def reward_functions(self) -> list[str]:
        return [reward for reward in self.rewards if reward not in BUILT_IN_REWARDS]

    @property
    def reward_weights(self) -> list[float]:
        return several(self.reward_weight) or [1.0] * len(self.rewards)

    @property
    def reward_names(self) -> list[str]:
        """As in the metrics. Namesakes are numbered."""
        names = [reward.rpartition(":")[2] for reward in self.rewards]
        return [name if names.count(name) == 1 else f"{name}-{at}" for at, name in enumerate(names, start=1)]
