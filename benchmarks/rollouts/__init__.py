"""Multi-turn RL through `shoal.rollouts`, with engines that are simulated by sleeps."""
