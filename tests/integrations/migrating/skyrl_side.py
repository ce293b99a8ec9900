import ray
import sides
import torch
from cases import Witness, coordinates
from skyrl.backends.skyrl_train.distributed import dispatch
from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch, TrainingOutputBatch


@ray.remote
class Worker(Witness):
    def as_batch(self, data):
        return TrainingOutputBatch({"rows": torch.tensor(self.answer(data["rows"].tolist()))})

    def as_output(self, data):
        return dispatch.WorkerOutput(
            loss_fn_outputs=[{"row": row} for row in self.answer(data["rows"].tolist())]
        )


def run(case):
    dp_size, pp_size, _ = case.shape
    actors = [
        dispatch.ActorInfo(worker, dispatch.MeshRank(dp, 0, tp, pp, 4, dp_size, pp_size))
        for worker, (dp, pp, tp) in zip(workers, coordinates(case.shape), strict=True)
    ]

    def call(kind, method, argument):
        chosen = dispatch.DispatchRegistry.get(kind)
        args, kwargs = chosen.validate_dispatch_args(argument)
        return ray.get(chosen.dispatch(actors, method, *args, **kwargs))

    def joined(results):
        return dispatch.concatenate_outputs_after_mesh_dispatch(actors, results)["rows"].tolist()

    batch = TrainingInputBatch({"rows": torch.tensor(case.given)})
    match case.mode:
        case '"pass_through"':
            return call("pass_through", "answer", case.given)
        case '"mesh"':
            return [result["rows"].tolist() for result in call("mesh", "as_batch", batch)]
        case '"mesh", then concatenate_outputs_after_mesh_dispatch':
            return joined(call("mesh", "as_batch", batch))
        case '"mesh", then WorkerOutput.cat':
            output = dispatch.WorkerOutput.cat(actors, call("mesh", "as_output", batch))
            return [entry["row"] for entry in output.loss_fn_outputs]
    staged = dispatch.MeshDispatch.stage_chunks(dp_size, batch, case.more["bounds"])
    return [
        joined(ray.get(dispatch.MeshDispatch.dispatch_from_staged(actors, "as_batch", s))) for s in staged
    ]


own = TrainingInputBatch({"rows": torch.tensor([1, 2, 3])})
own.metadata = {"step": 1, "uids": ["a", "b", "c"]}
parts = sides.through_shoal(
    "SkyRL", own, lambda part: [part["rows"].tolist(), part.batch_size, part.metadata]
)
ray.init()
workers = [Worker.remote() for _ in range(4)]
sides.report("SkyRL", workers, run, AssertionError, parts=parts)
