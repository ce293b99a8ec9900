"""What the two systems have in common, beside the recipe's default options."""

SYSTEMS = ["shoal", "rllib"]
LEARNERS = 2
WARM_UP = 250  # updates that are not timed
