"""Actors that turn tokens into tokens, as members of a pool."""
