"""A module of a namespace package, which uses its neighbour."""

import graders


def mark(x):
    return 2 * graders.reward(x)
