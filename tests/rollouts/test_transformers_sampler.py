"""The transformers sampler as its callers see it, in this process and in a pool."""

import asyncio
import copy
import json
import shutil
import threading
import time

import peft
import psutil
import pytest
import torch
import transformers
from forking import forked
from recipes.conftest import save_tiny_model
from rollouts.test_transformers_engine import PAGE, SIZES, model_of, request, tokens_read

import shoal
from shoal import rollouts, weights
from shoal.rollouts import Request, TransformersSampler
from shoal.rollouts._samplers.transformers import actor


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def sampler():
    return TransformersSampler(model_of(), stops=[], check=False)


def generate(sampler, requests, cohort=None):
    return asyncio.run(sampler.generate(requests, cohort))


@torch.no_grad()
def plain_log_probs(model, asked, made):
    logits = model(torch.tensor([asked.prompt + made.tokens[:-1]])).logits[0, -len(made.tokens) :]
    log_probs = (logits / asked.temperature).log_softmax(dim=1)
    return pytest.approx(log_probs[range(len(made.tokens)), made.tokens].tolist(), abs=1e-4)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def test_a_turn_that_ends_on_the_second_eos_id_is_not_truncated(folder, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 6]}))  # the tokenizer: 0
    made = generate(TransformersSampler(folder), request([2, 3], copies=256, limit=3))
    assert {one.tokens[-1] for one in made if len(one.tokens) == 3 and not one.is_truncated} == {0, 5, 6}
    assert any(one.is_truncated for one in made)
    for one in made:
        assert not {0, 5, 6} & set(one.tokens[:-1])
        assert one.is_truncated == (one.tokens[-1] not in (0, 5, 6))


def test_each_request_has_its_own_temperature_and_top_p(sampler):
    asked = [Request([2, 3], 5, 1, temperature=temperature) for temperature in (0.6, 1.5, 0.6)]
    *made, narrow, greedy = generate(sampler, [*asked, Request([4], 5, 1, top_p=0.01), Request([4], 5)])
    for one, completion in zip(asked, made, strict=True):
        assert completion.log_probs == plain_log_probs(sampler.model, one, completion)
    expected = sampler.model.generate(torch.tensor([[4]]), max_new_tokens=5, do_sample=False)[0, 1:].tolist()
    assert narrow.tokens == greedy.tokens == expected
    assert narrow.log_probs == [0] * 5


def test_samples_follow_the_models_distribution(folder):
    made = generate(TransformersSampler(folder), request([2, 3], copies=2000, limit=1))
    for token, log_prob in {one.tokens[0]: one.log_probs[0] for one in made}.items():
        share = sum(one.tokens == [token] for one in made) / len(made)
        assert share == pytest.approx(torch.tensor(log_prob).exp().item(), abs=0.04)


def test_calls_that_come_together_share_a_prefill_and_a_batch(sampler):
    async def main():
        return await asyncio.gather(*(sampler.generate([one]) for one in request(9, copies=4, limit=2)))

    read = tokens_read(sampler.model)
    made = [one.tokens for [one] in asyncio.run(main())]
    assert read == [9, 4]
    assert made == [one.tokens for one in generate(sampler, request(9, copies=4, limit=2))]
    assert generate(sampler, []) == []


def test_a_cancelled_call_frees_its_room_and_the_others_go_on():
    sampler = TransformersSampler(model_of(), stops=[], cache_tokens=31 * PAGE, check=False)
    read = tokens_read(sampler.model)

    async def main():
        running, beside, waiting, last = (
            asyncio.create_task(sampler.generate(request(length, copies=1, limit=limit)))
            for length, limit in ((3, 30 * PAGE - 3), (4, 39), (5, 30 * PAGE - 5), (6, 2))
        )
        await until(lambda: len(read) > 2)
        waiting.cancel()
        running.cancel()
        return await beside, await last

    assert [len(one.tokens) for [one] in asyncio.run(main())] == [39, 2]
    assert len(read) < 50
    assert (sampler._engine.busy, sampler._engine.runner.cache.used, sampler._open) == (False, 0, {})


def test_a_cohort_is_exact_beside_other_calls_and_neither_starves():
    async def play(sampler):
        asked, made = request(PAGE + 5, copies=3, limit=4) + request(7, limit=5), []
        for _ in range(3):
            made += (turn := await sampler.generate(asked, "ours"))
            asked = [a._replace(prompt=[*a.prompt, *b.tokens, 1]) for a, b in zip(asked, turn, strict=True)]
        return made

    async def crowded(sampler):
        async def crowd(cohort, limit):
            while True:
                await sampler.generate(request(PAGE + 5, limit=limit), cohort)
                served.append(limit)

        others = [asyncio.create_task(crowd(*one)) for one in ((None, 16), (None, 3), ("theirs", 2))]
        await until(lambda: served)
        made = await play(sampler)
        for task in others:
            task.cancel()
        return made

    served = []
    alone, shared = (TransformersSampler(model_of(), stops=[], check=False) for _ in range(2))
    assert asyncio.run(play(alone)) == asyncio.run(crowded(shared))
    assert min(map(served.count, (16, 3, 2))) >= 2


def test_a_failed_step_fails_the_open_calls_with_its_cause_and_no_later_one(sampler):
    expected = generate(sampler, request(9))
    read = tokens_read(sampler.model)

    async def main():
        calls = sampler.generate(request(9)), sampler.generate(request(5), "waiting")
        return await asyncio.gather(*calls, return_exceptions=True)

    with sampler.model.lm_head.register_forward_hook(lambda *_: None if len(read) < 3 else 1 / 0):
        assert list(map(type, asyncio.run(main()))) == [ZeroDivisionError] * 2
    assert generate(sampler, request(9)) == expected


def test_the_event_loop_goes_on_during_a_step_and_rest_waits_for_open_calls(sampler):
    entered, may_go_on = threading.Event(), threading.Event()

    @sampler.model.register_forward_pre_hook
    def wait(*_):
        entered.set()
        assert may_go_on.wait(10)

    async def main():
        call = asyncio.create_task(sampler.generate(request(9)))
        await until(entered.is_set)
        asyncio.get_running_loop().call_later(0.01, may_go_on.set)
        await sampler.rest()
        assert not sampler._engine.runner.cache.layers
        return call.result()

    assert asyncio.run(main()) == generate(sampler, request(9))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (Request([], 4), "has 0 tokens"),
        (Request([1], 0), "max_tokens=0"),
        (Request([1, 32], 4), "has the token 32, but the model has 32 tokens"),
        (Request([-1], 4), "has the token -1"),
        (Request("say 1", 4), "a list of token ids"),
        (Request([1], 4, 0, temperature=0), "give it no seed"),
        (Request([1], 2.5), "whole numbers"),
        (Request([1], 4, seed="a"), "whole numbers"),
        (Request([1] * 2000, 49), "max_context=2048"),
    ],
)
def test_a_bad_request_fails_its_call_alone(sampler, bad, message):
    async def main():
        good = asyncio.create_task(sampler.generate(request(3)))
        await asyncio.sleep(0)
        with pytest.raises((ValueError, TypeError), match=message):
            await sampler.generate([bad])
        return await good

    assert len(asyncio.run(main())) == 2


def test_a_model_that_would_be_sampled_wrongly_or_never_stop_is_refused():
    config = transformers.BertGenerationConfig(**SIZES)
    with pytest.raises(ValueError, match="bert-generation model cannot be sampled rightly"):
        TransformersSampler(transformers.AutoModelForCausalLM.from_config(config))
    with pytest.raises(ValueError, match="Give them as stops="):
        TransformersSampler(model_of())


def test_the_default_cache_fits_the_free_memory_and_ignores_small_changes_in_it(sampler, monkeypatch):
    def size_with(free):
        monkeypatch.setattr(actor, "free_memory", lambda device: free)
        return actor._cache_bytes(sampler.model, None)

    assert 2**19 <= (size := size_with(2**21)) <= 2**20
    assert size_with(size * 3) == size


@pytest.mark.parametrize("kind", ["whole", "frozen", "lora"])
def test_the_same_prompt_after_an_update_has_a_fresh_engines_log_probs(kind):
    model = model_of().requires_grad_(kind != "frozen")
    if kind == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    sampler, asked = TransformersSampler(model, stops=[]), request(PAGE + 5, limit=16)
    trained = {name for name, _ in model.named_parameters() if kind != "lora" or "lora_" in name}
    assert sampler.weights().keys() == trained
    before = generate(sampler, asked)
    for weight in sampler.weights().values():
        weight += torch.randn_like(weight) / 10
    sampler.pushed(1)
    after = generate(sampler, asked)
    assert after == generate(TransformersSampler(copy.deepcopy(model), stops=[]), asked) != before
    assert after[0].log_probs == plain_log_probs(model, asked[0], after[0])


class Learner(TransformersSampler):
    """Serves as a trainer, and as a sampler that a test can watch."""

    def learn(self):
        for weight in self.weights().values():
            weight *= 0.7

    def crawl(self):
        """Until a push has landed."""
        self.read = tokens_read(self.model)
        self.model.register_forward_pre_hook(lambda *_: time.sleep(0 if self.version() else 0.2))

    async def until_it_decodes(self):
        await until(lambda: len(self.read) > 1)


def test_a_push_lands_in_mid_request_and_each_token_has_the_log_prob_of_its_version(folder):
    asked = Request([2, 3, 4], 28, seed=0)
    with shoal.start() as cluster:
        trainer, mesh = (cluster.spawn(Learner, 1, **forked(__name__))(folder, stops=[]) for _ in range(2))
        pool = mesh.pool()
        channel = weights.connect(trainer, "weights", pool, "weights")  # it needs no `after`
        trainer.all("learn")().result()
        pool.all("crawl")().result()
        call = pool.call("generate")([asked])
        pool.all("until_it_decodes")().result()
        channel.push().result()
        [made] = call.result()

        async def episode(chat):
            await chat.complete(asked.prompt + made.tokens[:-1], 1)

        [again] = asyncio.run(rollouts.Policy(pool).play(episode, seed=None))

    old = made.versions.count(0)
    assert 0 < old < 28
    assert made.versions == [0] * old + [1] * (28 - old)
    model, cache = transformers.AutoModelForCausalLM.from_pretrained(folder), transformers.DynamicCache()
    with torch.no_grad():
        for at, given in enumerate([asked.prompt, *([token] for token in made.tokens[:-1])]):
            for weight in model.parameters() if at == old else ():
                weight *= 0.7
            logits = model(torch.tensor([given]), cache=cache).logits[0, -1]
            assert made.log_probs[at] == pytest.approx(
                logits.log_softmax(0)[made.tokens[at]].item(), abs=1e-4
            )
        [trace] = again.traces  # which read nothing that the old weights wrote
        expected = model(torch.tensor([trace.tokens[:-1]])).logits[0, -1].log_softmax(0).max().item()
    assert (trace.log_probs[-1], again.versions) == (pytest.approx(expected, abs=1e-5), [1])


class Measured(TransformersSampler):
    async def size_after(self, lengths):
        for length in lengths:
            await self.generate([Request([2] * length, 16)])
            self.pushed(0)
        return psutil.Process().memory_info().rss


@pytest.mark.slow
def test_prompts_of_ever_new_lengths_leave_its_memory_flat(monkeypatch):
    for name in (
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY",
        "LRU_CACHE_CAPACITY",
    ):  # a sampler in this process sets them
        monkeypatch.delenv(name, raising=False)
    with shoal.start() as cluster:
        mesh = cluster.spawn(Measured)(model_of(), stops=[], check=False)
        sizes = [
            mesh.one(Measured.size_after)(part).result() for part in (range(300, 200, -1), range(200, 1, -1))
        ]
    assert sizes[1] - sizes[0] < 16 << 20
