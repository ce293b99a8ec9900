"""A vLLM plugin with plain torch in place of the CPU build's compiled kernels, which PyPI's wheel lacks.

All else in the engine is vLLM's own: the scheduler, executor, workers, model and loader.
"""

import torch


def install():
    from vllm import ModelRegistry, envs
    from vllm import _custom_ops as ops
    from vllm.model_executor.custom_op import CustomOp
    from vllm.model_executor.models.llama import LlamaForCausalLM

    # Each of these spares the tests interpreters that would import vLLM again.
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.compute_slot_mapping_kernel_impl = map_slots
    torch.ops._C.silu_and_mul = None  # looked up, though never called
    CustomOp.enabled = classmethod(lambda _: False)  # so that vLLM takes its own plain versions
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = store
    ops.cpu_attention_with_kv_cache = attend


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
