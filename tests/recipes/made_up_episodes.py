"""Episodes for the trainer's tests, and their log-probabilities by a plain pass over each trace."""

import torch

from shoal.rollouts import Completion, Episode, Trace


def trace_of(*turns):
    """From lists of tokens that are given and sampled in turn."""
    trace = Trace()
    for given, sampled in zip(turns[::2], turns[1::2], strict=True):
        trace.extend(
            trace.tokens + given, Completion(sampled, [0.0] * len(sampled), [0] * len(sampled), False)
        )
    return trace


def episode_of(*turns, ending="stop"):
    return Episode([trace_of(*turns)], ending=ending)


def plain_scores(model, trace, temperature):
    """A row of its sampled tokens' log-probabilities, and one of entropy."""
    tokens, mask = torch.tensor(trace.tokens), torch.tensor(trace.mask[1:])
    logits = model(tokens[None], use_cache=False).logits[0, :-1][mask]
    policy = torch.distributions.Categorical(logits=logits / temperature)
    return torch.stack([policy.log_prob(tokens[1:][mask]), policy.entropy()])


@torch.no_grad()
def as_sampled_by(model, groups, temperature):
    """Fills in their log-probabilities."""
    for trace in traces_of(groups):
        values = iter(plain_scores(model, trace, temperature)[0].tolist())
        trace.log_probs = [next(values) if is_sampled else 0.0 for is_sampled in trace.mask]
    return groups


def traces_of(groups):
    return [trace for group in groups for episode in group for trace in episode.traces]
