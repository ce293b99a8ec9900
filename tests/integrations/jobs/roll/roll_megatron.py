"""ROLL's Megatron model, converter and gathering, on two ranks, into real engines. It does not train."""

import types

import torch.distributed as dist
import vllm
from mcore_adapter import TrainingArguments
from mcore_adapter.models import AutoModel
from megatron.core import mpu, tensor_parallel
from vllm_driver import sample
from vllm_models import continuation, llama, on_ranks, save

from shoal.integrations.roll import _trainer
from shoal.integrations.vllm import EXTENSION, connect

SPLITS = ["tensor_model_parallel_size", "pipeline_model_parallel_size"]
tensor_parallel.model_parallel_cuda_manual_seed = lambda seed: None


def start_engine():
    options = {"dtype": "float32", "skip_tokenizer_init": True, "enforce_eager": True, "load_format": "dummy"}
    return [vllm.LLM(folders[0], worker_extension_cls=EXTENSION, **options)]


def train(rank, llm):
    try:
        push_each(llm)
    finally:
        llm.llm_engine.engine_core.shutdown()


def push_each(llm):
    for split, folder, tokens in zip(SPLITS, folders, expected, strict=True):
        mpu.destroy_model_parallel()
        arguments = TrainingArguments(use_cpu=True, transformer_impl="local", **{split: 2})
        models = AutoModel.from_pretrained(folder, arguments, use_cpu_initialization=True).get_models()
        worker = types.SimpleNamespace(
            strategy=types.SimpleNamespace(models_unwrapped=models),
            pipeline_config=types.SimpleNamespace(model_update_buffer_size_mb=0.2),
        )
        with connect(_trainer._megatron_tensors(worker), llm, group=dist.group.WORLD) as connection:
            connection.push()
        assert sample(llm) == tokens


if __name__ == "__main__":
    sources = [llama(seed, tie_word_embeddings=True) for seed in range(2)]
    folders = [save(source, split) for source, split in zip(sources, SPLITS, strict=True)]
    expected = list(map(continuation, sources))
    assert expected[0] != expected[1]
    assert on_ranks(2, train, start_engine) == [0, 0]
