"""From completions to their scores."""
