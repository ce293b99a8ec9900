"""From a file to the prompts of each step, and the answers that count as right."""
