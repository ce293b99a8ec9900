"""What a dry run starts in place of a model. Its workers need not import torch."""

from pathlib import Path


class EmptyActor:
    def __init__(self, *arguments: object) -> None:
        pass

    def sees(self, path: Path) -> bool:
        return path.exists()
