"""Apart from the program, so that the four workers need not import NeMo-RL."""

import ray
from cases import Witness


@ray.remote
class Worker(Witness):
    def whole(self, x):
        return self.answer(x)

    def piece(self, data):
        return {"rows": self.answer(data and data["rows"])}
