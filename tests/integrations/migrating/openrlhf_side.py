import ray
import sides
from openrlhf_worker import Worker, launcher


def run(case):
    group.duplicate_actors = case.shape[2]
    if case.mode == "async_run_method":
        return ray.get(group.async_run_method("answer", case.given))
    results = ray.get(group.async_run_method_batch("item", row=case.given))
    if case.mode == "async_run_method_batch":
        return results
    return [row for result in results[:: group.duplicate_actors] for row in result]  # left to the caller


ray.init()
group = launcher.RayActorGroup(1, 4, ray.remote(Worker))
sides.report("OpenRLHF", group._actor_handlers, run, ValueError)
