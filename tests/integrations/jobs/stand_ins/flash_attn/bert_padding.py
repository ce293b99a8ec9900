"""Between padded rows and their tokens end to end."""

import torch
from einops import rearrange  # noqa: F401


def index_first_axis(tensor, indices):
    return tensor[indices]


def unpad_input(padded, attention_mask, unused_mask=None):
    lengths, kept = attention_mask.sum(-1, dtype=torch.int32), attention_mask.flatten().nonzero().flatten()
    ends = torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=torch.int32)])
    return padded.flatten(0, 1)[kept], kept, ends, int(lengths.max()), lengths


def pad_input(hidden_states, indices, batch, seqlen):
    rows = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return rows.index_copy(0, indices, hidden_states).unflatten(0, (batch, seqlen))
