"""With equal weights, the trainer gives each token of an episode the probability that the sampler gave it.

tests/integrations/vllm_ratio.py asks the same of vLLM.
"""

import dataclasses

import pytest
from forking import forked
from recipes.ratio import OPTIONS, Watched, check_ratio
from scripted import save_chat_model

import shoal
from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._sampling.sampler import TransformersSampler
from shoal.recipes.grpo._training import packed_attention

FORKED = forked("recipes.ratio", "peft", "transformers.models.llama.modeling_llama")


class Padded(Watched):
    def __init__(self, start, options):
        packed_attention.FAMILIES = ()
        super().__init__(start, options)
        assert not self.packs


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return Pretrained("tiny", save_chat_model(tmp_path_factory.mktemp("chat")))


@pytest.fixture(scope="module")
def cluster():
    with shoal.start() as running:
        yield running


@pytest.fixture(scope="module")
def samplers(cluster, start):
    return cluster.spawn(TransformersSampler, **FORKED)(start, OPTIONS).pool()


@pytest.mark.parametrize(("trainer", "top_p"), [(Watched, 1), (Watched, 0.8), (Padded, 0.8)])
def test_the_ratio_is_1_on_episodes_of_several_turns(cluster, start, samplers, trainer, top_p):
    check_ratio(cluster.spawn(trainer, **FORKED), start, samplers, top_p=top_p)


def test_the_sampler_follows_the_steps_of_adapters(cluster, start):
    mesh = cluster.spawn(TransformersSampler, **FORKED)(start, dataclasses.replace(OPTIONS, lora=4))
    check_ratio(cluster.spawn(Watched, **FORKED), start, mesh.pool(), lora=4)
