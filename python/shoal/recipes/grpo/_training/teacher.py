"""On-policy distillation: another model says how likely it finds each token that the policy wrote."""

from shoal.recipes import BadInput
from shoal.recipes.grpo._model.pretrained import Pretrained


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
