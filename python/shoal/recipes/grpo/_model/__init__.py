"""The language model, and what its roles share."""
