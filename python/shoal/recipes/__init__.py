"""Training programs written against Shoal's public API. Each needs an extra, such as `shoal[llm]`."""

__all__ = ["BadInput"]


class BadInput(ValueError):
    """An option, a file or the installation rules the job out. The message is one line, for the user."""
