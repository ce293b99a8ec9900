"""Actors that form a process group."""

import torch
import torch.distributed as dist
from tensor_values import poison
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shoal
from shoal.weights import Shard

PADDING = 255.0


class Rank:
    def __init__(self, backend="gloo"):
        dist.init_process_group(backend)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def run(self, function, *args):
        return function(self, *args)

    def weights(self):
        return self.model.state_dict()

    def gathered(self):
        return {name: getattr(value, "full_tensor", value.clone)() for name, value in self.weights().items()}


class LlamaTrainer(Rank):
    def __init__(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        torch.manual_seed(0)
        sizes = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 2}
        config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True)
        self.model = LlamaForCausalLM(config)
        for module in [*self.model.model.layers, self.model]:
            fully_shard(module, mesh=init_device_mesh("cpu", (self.size,)))
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def step(self):
        tokens = torch.arange(8)[None] + self.rank
        self.model(tokens, labels=tokens).loss.backward()
        self.optimizer.step()


class FusedLlama:
    """Half of the same model as an inference engine holds it: bfloat16, fused, with a padded vocabulary."""

    def __init__(self, rank):
        shapes = {"qkv": (32, 32), "o": (32, 16), "gate_up": (44, 32), "down": (32, 22), "norms": (2, 32)}
        self.rank = rank
        self.layers = [
            {name: poison(shape, torch.bfloat16) for name, shape in shapes.items()} for _ in range(2)
        ]
        self.embedding, self.norm = torch.full((64, 32), PADDING).bfloat16(), poison([32], torch.bfloat16)

    def tensors(self):
        return self.layers, self.embedding, self.norm

    def weights(self):
        def half(view, axis):
            shape, offset = list(view.shape), [0, 0]
            shape[axis], offset[axis] = 2 * view.shape[axis], self.rank * view.shape[axis]
            return Shard(view, shape, offset)

        words = Shard(self.embedding[: 101 - 64 * self.rank], (101, 32), (64 * self.rank, 0))
        named = {"model.embed_tokens.weight": words, "lm_head.weight": words, "model.norm.weight": self.norm}
        for number, layer in enumerate(self.layers):
            (q, k, v), (gate, up) = layer["qkv"].split([16, 8, 8]), layer["gate_up"].chunk(2)
            rows = {"self_attn.q": q, "self_attn.k": k, "self_attn.v": v, "mlp.gate": gate, "mlp.up": up}
            views = {f"{name}_proj": half(view, 0) for name, view in rows.items()} | {
                "self_attn.o_proj": half(layer["o"], 1),
                "mlp.down_proj": half(layer["down"], 1),
                "input_layernorm": layer["norms"][0],
                "post_attention_layernorm": layer["norms"][1],
            }
            named |= {f"model.layers.{number}.{name}.weight": view for name, view in views.items()}
        return named


class ParallelMlp(Rank):
    """A rank of a pool's member, which has a process group of its own."""

    def __init__(self, folder):
        place = shoal.context().coords
        store = f"file://{folder}/member-{place['dp']}"
        dist.init_process_group("gloo", init_method=store, rank=place["tp"], world_size=2)
        self.model = torch.nn.Sequential(torch.nn.Linear(5, 6), torch.nn.Linear(6, 1))
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        parallelize_module(self.model, init_device_mesh("cpu", (2,)), plan)


def build_mlp(actor, seed, hidden, data_ranks):
    """Under FSDP2 and tensor parallelism together."""
    torch.manual_seed(seed)
    actor.model = torch.nn.Sequential(torch.nn.Linear(5, hidden), torch.nn.Linear(hidden, 1))
    mesh = init_device_mesh("cpu", (data_ranks, actor.size // data_ranks), mesh_dim_names=("dp", "tp"))
    parallelize_module(actor.model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(actor.model, mesh=mesh["dp"])
