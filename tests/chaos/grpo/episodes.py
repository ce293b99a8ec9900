"""The recipe's episodes, with a witness. It is apart from the others, which import torch."""

from pathlib import Path

from shoal import rollouts
from shoal.recipes.grpo._episodes.actor import Episodes


class NotingEpisodes(Episodes):
    """Notes each episode that begins anew. If its group is then given up, no step's figures have it."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        restart = rollouts.Chat.restart

        def note_and_restart(chat):
            with Path("restarts").open("a") as restarts:
                restarts.write("\n")
            restart(chat)

        rollouts.Chat.restart = note_and_restart
