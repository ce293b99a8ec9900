"""A run's figures in Weights & Biases."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shoal.recipes import BadInput
from shoal.recipes._metrics import Listener


def require_login() -> None:
    if os.environ.get("WANDB_MODE") not in ("offline", "dryrun", "disabled"):
        with _refusals() as wandb:
            wandb.login()


@contextlib.contextmanager
def wandb_run(project: str, folder: Path, options: dict[str, Any]) -> Iterator[Listener]:
    """One run there for each output folder, however often it is resumed."""
    id_file = folder / "wandb" / "run-id.txt"
    is_new = not id_file.exists()
    if is_new:
        id_file.parent.mkdir(exist_ok=True)
        id_file.write_text(os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex)
    with _refusals() as wandb:
        run = wandb.init(
            project=project,
            id=id_file.read_text().strip(),
            resume=None if is_new else "allow",
            name=os.environ.get("WANDB_NAME") or folder.resolve().name,
            dir=folder,
            config=options,
            allow_val_change=True,
            reinit="create_new",  # the program may have a run of its own
            settings=wandb.Settings(console="off"),
        )
    with run:
        # Its own step cannot go back, as ours does at a resume.
        run.define_metric("*", step_metric="step")
        yield lambda step, figures: run.log({**figures, "step": step})


@contextlib.contextmanager
def _refusals() -> Iterator[Any]:
    import wandb

    try:
        yield wandb
    except wandb.Error as error:
        cause = " ".join(str(error).split()).removesuffix(".")
        raise BadInput(f"--wandb: {cause}. To log to files only, set WANDB_MODE=offline") from None
