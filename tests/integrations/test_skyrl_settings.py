"""SkyRL's settings for speculative decoding. They need no SkyRL; jobs/skyrl has the rest."""

import importlib
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest

import shoal

PACKAGE = "shoal.integrations.skyrl"
KWARGS = ["engine_init_kwargs", "prefill_init_kwargs", "decode_init_kwargs"]


@pytest.fixture
def check(monkeypatch):
    package = ModuleType(PACKAGE)  # its own __init__ imports SkyRL
    package.__path__ = [str(Path(shoal.__file__).parent / "integrations/skyrl")]
    monkeypatch.setitem(sys.modules, PACKAGE, package)
    settings = importlib.import_module(f"{PACKAGE}._settings")
    del sys.modules[settings.__name__]
    trainer = SimpleNamespace(policy=SimpleNamespace(model=SimpleNamespace(lora=None)))

    def check(place, config):
        given = {place: {"speculative_config": config}} if place else {"speculative_config": config}
        engine = {"weight_sync_backend": "nccl", "engine_init_kwargs": {}} | given
        settings.check(trainer, SimpleNamespace(**engine))

    return check


@pytest.mark.parametrize("place", [None, *KWARGS])
def test_only_a_way_with_weights_is_refused_wherever_it_is_set(check, place):
    for config in None, {"method": "ngram"}, {"method": "suffix"}:
        check(place, config)
    name = ".".join(filter(None, ["inference_engine", place, "speculative_config"]))
    for config in {"method": "mtp"}, {"model": "a-small-one"}:
        with pytest.raises(shoal.Error, match=name):
            check(place, config)
