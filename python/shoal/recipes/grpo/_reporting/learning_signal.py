"""Notices a run in which no step has a gradient, and says why."""

from collections import Counter

import numpy as np

from shoal.recipes.grpo._episodes.summary import Digest
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._rewards.scores import Scores


class LearningSignal:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.steps = 0
        self.was_seen = False
        self._completions = self._truncated = self._failures = 0
        self._texts_vary = self._had_advantages = False
        self._rewards: set[float] = set()
        self._counts = Counter[str]()

    def add(self, scores: Scores, digest: Digest, gradient_norm: float) -> None:
        self.steps += 1
        has_signal = digest.has_advantages or self._options.teacher  # the KL term alone teaches nothing
        self.was_seen |= bool(has_signal and gradient_norm)
        if self.was_seen:
            return
        self._had_advantages |= digest.has_advantages
        self._completions += digest.episodes
        self._truncated += digest.truncated
        self._failures += len(scores.failures)
        self._texts_vary |= digest.texts_vary
        self._counts += digest.counts
        self._rewards.update(scores.rewards[~np.isnan(scores.rewards)].tolist())

    def why_none(self) -> str:
        if self._options.mask_truncated and self._truncated == self._completions:
            return "every completion was cut off, and so masked. Raise --max-new-tokens"
        if not self._options.has_reward:
            return "the teacher agrees with the model on every token"
        if self._had_advantages:
            return "the rewards differed, but every gradient was 0. Try a higher --temperature"
        if 2 * self._failures >= self._completions:
            return f"the reward failed on {self._failures} of the {self._completions} completions"
        equal = "the completions of each prompt all got the same reward"
        if len(self._rewards) == 1:
            equal = f"every completion got a reward of {next(iter(self._rewards)):g}"
        if self._options.calls_tools and not self._counts["tool_calls"]:
            malformed = (
                f" ({count} calls were malformed)" if (count := self._counts["malformed_calls"]) else ""
            )
            return f"{equal}, and no tool was called{malformed}. An example turn in the prompts often helps"
        if self._options.data and 2 * self._truncated >= self._completions:
            cut = f"{self._truncated} of {self._completions} were cut off at {self._options.max_new_tokens}"
            check = ", or check the reward against samples.jsonl" * bool(self._options.reward_functions)
            return f"{equal}, and {cut} tokens. Raise --max-new-tokens{check}"
        if not self._texts_vary:
            return f"{equal}, as a prompt's completions were all the same text. Raise --temperature"
        return (
            f"{equal}, so none was better than another. Check the reward against samples.jsonl, or try a "
            "larger --group, or prompts that the model gets right only some of the time"
        )
