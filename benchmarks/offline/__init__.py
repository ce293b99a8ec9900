"""IQL on two learners, in Shoal and in RLlib."""
