"""How the hosts of a run find each other, and prove that they belong to it."""
