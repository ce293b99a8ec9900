"""Batches as columns and the structure around them: cutting them by rows, and joining results."""
