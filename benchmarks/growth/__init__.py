"""How Shoal's costs grow with ten times the work."""
