"""From scored completions to new weights."""
