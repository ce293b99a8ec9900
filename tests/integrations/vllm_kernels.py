"""A vLLM plugin with plain torch in place of the CPU build's compiled kernels, which PyPI's wheel lacks.

All else in the engine is vLLM's own: the scheduler, executor, workers, model and loader.
"""

import os
import types

import torch


def install():
    from vllm import ModelRegistry, envs
    from vllm import _custom_ops as ops
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.custom_op import CustomOp
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.model_executor.models.mixtral import MixtralForCausalLM
    from vllm_int16 import Int16

    # Each of these spares the tests interpreters that would import vLLM again.
    for model in LlamaForCausalLM, MixtralForCausalLM:
        ModelRegistry.register_model(model.__name__, model)
    envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.compute_slot_mapping_kernel_impl = map_slots
    torch.ops._C.silu_and_mul = None  # looked up, though never called
    CustomOp.enabled = classmethod(lambda _: False)  # so that vLLM takes its own plain versions
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = store
    ops.cpu_attention_with_kv_cache = attend
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
    torch.ops._C.fused_gumbel_argmax = draw
    torch.ops._C.prepack_moe_weight = lambda weight, packed, isa: packed.copy_(weight.flip(-1))
    torch.ops._C.cpu_fused_moe = run_experts
    # Replicas that share experts need these two, which vLLM has only for GPUs.
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = gather_rows, reduce_rows
    imitate_sleep()
    register_quantization_config("int16")(Int16)


def imitate_sleep():
    """A CPU's worker ignores sleep. This one keeps the record that a GPU's allocator does.

    Its weights are lost while it sleeps. From level 1 it wakes with those that it had, whatever was written.
    """
    from vllm import device_allocator
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.worker.cpu_worker import CPUWorker

    memory = {tag: types.SimpleNamespace(tag=tag, is_asleep=False) for tag in ("weights", "kv_cache")}
    device_allocator.get_mem_allocator_instance = lambda: types.SimpleNamespace(pointer_to_data=memory)
    offloaded = {}

    def sleep(worker, level=1):
        worker.model_config.enable_sleep_mode = True
        for parameter in worker.get_model().parameters():
            if level == 1:
                offloaded[parameter] = parameter.data.clone()
            parameter.data.fill_(torch.nan)
        for data in memory.values():
            data.is_asleep = True
        note("sleep")

    def wake_up(worker, tags=None):
        tags = [tag for tag in tags or memory if memory[tag].is_asleep]
        while offloaded and "weights" in tags:
            parameter, values = offloaded.popitem()
            parameter.data.copy_(values)
        for tag in tags:
            memory[tag].is_asleep = False
        note("+".join(tags))

    def note(event):
        with open(f"sleep-{os.environ.get('RANK', 0)}.txt", "a") as events:
            print(event, file=events)

    CPUWorker.sleep, CPUWorker.wake_up = sleep, wake_up
    CpuPlatform.is_sleep_mode_available = lambda _: True


def gather_rows(group, tensors, dim=0, sizes=None):
    by_rank = [None] * group.world_size
    torch.distributed.all_gather_object(by_rank, tensors, group.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*by_rank, strict=True)]


def reduce_rows(group, tensor, dim=0, sizes=None):
    torch.distributed.all_reduce(total := tensor.clone(), group=group.cpu_group)
    return total.split(sizes or total.size(dim) // group.world_size, dim)[group.rank_in_group]


def draw(logits, seeds):
    generators = [torch.Generator().manual_seed(seed) for seed in seeds.tolist()]
    rows = zip(logits.float().softmax(-1), generators, strict=True)
    return torch.cat([torch.multinomial(row, 1, generator=generator) for row, generator in rows])


def run_experts(output, hidden, gate_up, down, _gate_up_bias, _down_bias, shares, chosen, *_):
    """Like the real one, it reads only weights that have been packed."""
    gate, up = torch.einsum("th,tkih->tki", hidden, gate_up.flip(-1)[chosen]).chunk(2, -1)
    inner = torch.nn.functional.silu(gate) * up * shares[..., None].to(up.dtype)
    output.copy_(torch.einsum("tki,tkhi->th", inner, down.flip(-1)[chosen]))


def map_slots(starts, positions, table, slots, block_size):
    requests = torch.repeat_interleave(starts.diff().long())
    positions = positions[: len(requests)]
    slots[: len(requests)] = table[requests, positions // block_size] * block_size + positions % block_size


def store(key, value, key_cache, value_cache, slots, *_, **__):
    block_size = key_cache.shape[2]
    for new, cache in (key, key_cache), (value, value_cache):
        cache[slots // block_size, :, slots % block_size] = new[: len(slots)]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    for request, length in enumerate(seq_lens.tolist()):
        start, end = query_start_loc[request : request + 2].tolist()
        blocks = block_table[request, : -(-length // key_cache.shape[2])]
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache)
        )
        seen = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
        mixed = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, seen, scale=scale, enable_gqa=True
        )
        output[start:end] = mixed.transpose(0, 1).reshape(output[start:end].shape)
