"""What every system is given, beside the recipe's default options."""

DATASET = "pointmaze/umaze-pieces-v0"
# The paper's for its mazes, with targets that move ten times as fast, for a run that is far shorter.
SETTINGS = {"expectile": 0.9, "beta": 10, "reward_scale": 1, "reward_shift": -1, "target_rate": 0.05}
STEPS = 2000
PERIOD = 100  # updates between readings of the clocks. The first such period is not timed.
