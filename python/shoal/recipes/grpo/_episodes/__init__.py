"""From prompts to scored groups of episodes, and on to the trainers."""
