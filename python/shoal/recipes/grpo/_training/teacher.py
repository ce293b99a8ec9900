"""On-policy distillation: another model says how likely it finds each token that the policy wrote."""

from dataclasses import replace

import numpy as np

import shoal
from shoal.recipes import BadInput
from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._rewards.scores import Scores
from shoal.recipes.grpo._rollouts import Rollouts
from shoal.recipes.grpo._training.batch import Batch, make_batch
from shoal.recipes.grpo._training.reference import Reference


def check_teacher(teacher: Pretrained, student: Pretrained) -> None:
    """Raises `BadInput` unless it can read whatever the student writes. It may have more tokens."""
    problem = f"the teacher {teacher.name} has another vocabulary than {student.name}"
    advice = "It reads the student's tokens, so choose a model with the same tokenizer"
    ours, theirs = (model.tokenizer().get_vocab() for model in (student, teacher))
    if differing := [token for token in ours if theirs.get(token) != ours[token]]:
        token = min(differing, key=ours.get)
        first = f"{token!r} is {ours[token]} in the student and {theirs.get(token, 'missing')} in the teacher"
        raise BadInput(f"{problem}: {len(differing):,} of {len(ours):,} tokens differ, and {first}. {advice}")
    if (teacher.vocabulary or 0) < (student.vocabulary or 0):
        raise BadInput(f"{problem}: {teacher.vocabulary} embeddings, against {student.vocabulary}. {advice}")
    if (limit := teacher.limit) and (student.longest_sequence or 0) > limit.tokens:
        raise BadInput(
            f"the longest prompt and completion, of {student.longest_sequence} tokens, exceed the "
            f"{limit.tokens} that the teacher {teacher.name} {limit.reason}. Lower --max-new-tokens"
        )


def taught(teacher: shoal.Mesh[Reference], batch: Batch) -> Batch:
    annotated = teacher.map(Reference.annotate)(shoal.rows(batch, cost="cost")).result()
    return replace(batch, teacher_log_probs=annotated.reference_log_probs)


def divergence(batch: Batch) -> float:
    """An estimate of the reverse KL from the teacher, for each token that is trained on."""
    trained = (np.arange(batch.tokens.shape[2]) < batch.lengths[..., None]) & (batch.weights > 0)[..., None]
    return float((batch.sampled_log_probs - batch.teacher_log_probs)[trained].sum() / max(trained.sum(), 1))


def teachers_scores(teacher: shoal.Mesh[Reference], rollouts: Rollouts, options: Options) -> Scores:
    """In place of a reward: its mean log-probability for each completion's tokens."""
    whole = make_batch(rollouts, np.zeros(rollouts.lengths.shape), replace(options, mask_truncated=False))
    real = np.arange(rollouts.tokens.shape[2]) < rollouts.lengths[..., None]
    return Scores(taught(teacher, whole).teacher_log_probs.mean(axis=2, where=real, dtype=np.float64))
