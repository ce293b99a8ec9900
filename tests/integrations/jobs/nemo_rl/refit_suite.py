"""Cases that a whole job cannot reach. NeMo-RL's synchronizer, mixins and vLLM are real; Ray is left out."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
import ray
import torch
import torch.distributed as dist
import transformers
import vllm
import vllm_models
from nemo_automodel.components._peft.lora import PeftConfig, apply_lora_to_linear_modules
from nemo_automodel.components.models.common.utils import BackendConfig
from nemo_automodel.components.models.qwen3_moe.model import Qwen3MoeForCausalLM
from nemo_rl.models.generation.vllm import vllm_backend
from nemo_rl.models.generation.vllm.checkpoint_engine import VllmCheckpointEngineRpcMixin
from nemo_rl.models.policy.workers import checkpoint_engine as mixins
from nemo_rl.models.policy.workers.dtensor_policy_worker_v2 import dtensor_params_generator
from nemo_rl.weight_sync.factory import create_weight_synchronizer
from torch.distributed.fsdp import fully_shard

import shoal
from shoal import weights
from shoal.integrations.nemo_rl._policy import shards_of

TRANSPORT = "shoal.integrations.nemo_rl:Transport"
EXTENSION = vllm_backend.VllmInternalWorkerExtensionWithCheckpointEngine


class Rank(mixins.PolicyCheckpointEngineMixin):
    def __init__(self, rank, store):
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        self.rank, self.model = rank, vllm_models.sharded(self.made())

    def made(self):
        return vllm_models.tied_llama(1)

    def _checkpoint_engine_params(self):
        return dtensor_params_generator(self.model, torch.float32)

    @torch.no_grad()
    def train(self):
        """Returns what NeMo-RL's own refit would send."""
        for parameter in self.model.parameters():
            parameter.mul_(1.1)
        return {name: one.numpy() for name, one in dtensor_params_generator(self.model, torch.float32)}


class DTensorRank(mixins.DTensorCheckpointEngineSendMixin, Rank):
    cpu_offload = False


class LoraRank(DTensorRank):
    lora_enabled = True

    def made(self):
        model = super().made()
        apply_lora_to_linear_modules(model, PeftConfig(target_modules=["*_proj"]))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.1)
        return model


class MegatronLikeRank(mixins.MegatronCheckpointEngineSendMixin, Rank):
    """Megatron needs CUDA. Its worker gathers in a generator too, and adds the scales of an FP8 cache."""

    scales = ()

    def _iter_params_with_optional_kv_scales(self, kv_scales):
        yield from self._checkpoint_engine_params()
        for name in self.scales:
            yield name, torch.tensor([(kv_scales or {}).get(name, 1.0)])


class ScalingRank(MegatronLikeRank):
    scales = ("k_scale",)


class Engine(VllmCheckpointEngineRpcMixin):
    def __init__(self, rank, model):
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        extension = f"{EXTENSION.__module__}.{EXTENSION.__name__}"
        options = {"enforce_eager": True, "enable_prefix_caching": False, "load_format": "dummy"}
        self.llm = vllm.LLM(model, dtype="float32", worker_extension_cls=extension, **options)
        (self.worker,) = self.llm.collective_rpc(lambda wrapper: wrapper.worker)

    def sample(self):
        settings = vllm.SamplingParams(temperature=0, max_tokens=vllm_models.LENGTH, logprobs=0)
        (output,) = self.llm.generate({"prompt_token_ids": vllm_models.PROMPT}, settings)[0].outputs
        return output.token_ids, output.cumulative_logprob

    def in_worker(self, function):
        return function(self.worker)


def _start(kind, *args):
    global _actor
    _actor = kind(*args)


def _call(method, kwargs):
    result = getattr(_actor, method)(**kwargs)
    return asyncio.run(result) if asyncio.iscoroutine(result) else result


class Group:
    """What the synchronizer uses of a worker group, on forks."""

    def __init__(self, stack, count, kind, argument):
        fork = multiprocessing.get_context("fork")
        self.workers = [ProcessPoolExecutor(1, fork, _start, (kind, rank, argument)) for rank in range(count)]
        for worker in self.workers:
            worker.submit(int)
            stack.callback(worker.shutdown)
            for process in worker._processes.values():
                stack.callback(process.kill)

    def run_all_workers_single_data(self, method, run_rank_0_only_axes=(), **kwargs):
        return [worker.submit(_call, method, kwargs) for worker in self.workers]

    def run_all_workers_multiple_data(self, method, method_args, run_rank_0_only_axes, common_kwargs):
        calls = zip(self.workers, method_args, strict=True)
        return [one.submit(_call, method, {"method_args": args, **common_kwargs}) for one, args in calls]

    def __call__(self, method, **kwargs):
        return _results(self.run_all_workers_single_data(method, **kwargs))[0]


def _results(futures):
    return [future.result(120) for future in futures]


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(ray, "get", _results)

    def start(kind, **options):
        model = vllm_models.save(vllm_models.tied_llama(0), tmp_path / "model")
        policy, engine = Group(stack, 2, kind, tmp_path / "store"), Group(stack, 1, Engine, model)
        config = {"refit_transport": TRANSPORT, "refit_cfg": {TRANSPORT: options}}
        config["vllm_cfg"] = {"async_engine": False}
        refit = create_weight_synchronizer(
            SimpleNamespace(worker_group=policy, prepare_refit_info=dict),
            SimpleNamespace(worker_group=engine, cfg=config, dp_size=1, prepare_refit_info=id),
            "vllm",
            colocated=False,
        )
        refit.init_communicator()
        return policy, engine, refit

    with contextlib.ExitStack() as stack:
        yield start


def step(policy, engine, refit):
    model = vllm_models.tied_llama(0)
    model.load_state_dict({name: torch.from_numpy(one) for name, one in policy("train").items()})
    refit.sync_weights()
    tokens, log_probs = vllm_models.greedy(model)
    assert engine("sample") == (tokens, pytest.approx(sum(log_probs), abs=1e-3))


@pytest.mark.parametrize(
    ("kind", "options", "way"),
    [
        (DTensorRank, {"release_after_refit": True}, "each rank's shards"),
        (LoraRank, {}, "gathered tensors"),
        (MegatronLikeRank, {}, "gathered tensors"),
    ],
)
def test_the_engine_samples_as_the_policy_would(start, capfd, kind, options, way):
    job = start(kind, **options)
    for _ in range(2):
        step(*job)
    assert capfd.readouterr().out.count(f"from {way}") == 2


def _note_batches(worker):
    worker.batches = []
    worker._load_weights = worker.batches.append


def _noted(worker):
    return [(name, tensor.tolist()) for batch in worker.batches for name, tensor in batch if "scale" in name]


def test_nemo_rls_loader_gets_this_refits_scales(start):
    _, engine, refit = start(ScalingRank, device="cpu")
    engine("in_worker", function=_note_batches)
    for scale in 2.0, 3.0:
        refit.sync_weights(kv_scales={"k_scale": scale})
    assert engine("in_worker", function=_noted) == [("k_scale", [2.0]), ("k_scale", [3.0])]


def _derive_head(worker):
    """As kernels that repack do, it computes with a copy that is made after loading."""
    method = worker.get_model().lm_head.quant_method
    process = method.process_weights_after_loading

    def repack(layer):
        process(layer)
        layer.repacked = layer.weight.detach().clone()

    method.process_weights_after_loading = repack
    method.apply = lambda layer, hidden, bias=None: torch.nn.functional.linear(hidden, layer.repacked, bias)
    repack(worker.get_model().lm_head)


def test_what_vllm_derives_is_made_again_after_nemo_rls_loader(start):
    _, engine, _ = job = start(DTensorRank, device="cpu")
    engine("in_worker", function=_derive_head)
    for _ in range(2):
        step(*job)


def _break_loader_once(worker):
    def load(batch):
        del worker._load_weights
        raise MemoryError("no room for this batch")

    worker._load_weights = load


def _is_torn(worker):
    return worker.shoal_status("")["value"]["is_torn"]


def test_a_failed_refit_names_its_cause_and_the_next_works_after_shutdown(start):
    policy, engine, refit = job = start(DTensorRank, device="cpu", timeout=60)
    engine("in_worker", function=_break_loader_once)
    with pytest.raises(shoal.Error, match="no room for this batch"):
        refit.sync_weights()
    assert refit.is_stale
    assert engine("in_worker", function=_is_torn)
    with pytest.raises(shoal.Error, match=r"call the weight synchronizer's shutdown\(\)"):
        refit.sync_weights()
    refit.shutdown()
    step(*job)

    engine("in_worker", function=_die_in_loader)
    with pytest.raises(shoal.Error, match=r"the vLLM worker on \S+ \(pid \d+\) is gone"):
        refit.sync_weights()
    assert policy("train"), "no rank is left in a collective"


def _die_in_loader(worker):
    worker._load_weights = lambda batch: signal.raise_signal(signal.SIGKILL)


def test_each_rank_has_its_own_part_of_automodels_stacked_experts():
    def check(rank):
        torch.manual_seed(0)
        sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
        config = transformers.Qwen3MoeConfig(**vllm_models.SIZES, **sizes)
        model = Qwen3MoeForCausalLM(config, backend=BackendConfig(experts="torch", dispatcher="torch"))
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter)
        worker = mixins.DTensorCheckpointEngineSendMixin()
        worker.model = fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
        wholes, shards = dict(dtensor_params_generator(model, torch.bfloat16)), shards_of(worker)()
        assert shards.keys() == wholes.keys() >= {"model.layers.1.mlp.experts.3.up_proj.weight"}
        for name, given in shards.items():
            [shard] = given if isinstance(given, list) else weights.local_shards(given)
            own, offset = shard.tensor, shard.offset
            box = tuple(slice(start, start + size) for start, size in zip(offset, own.shape, strict=True))
            assert torch.equal(own.bfloat16(), wholes[name][box])
            dist.all_reduce(count := torch.tensor(own.numel()))
            assert count == wholes[name].numel()

    assert vllm_models.on_ranks(2, check) == [0, 0]
