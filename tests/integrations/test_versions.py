"""Which releases of a framework an adapter takes."""

import importlib.metadata

import pytest

import shoal
from shoal.integrations._versions import require


@pytest.mark.parametrize("found", ["0.3", "0.3.0", "0.3.0.dev5+gabc", "0.3.0rc1", "0.9.12.post1", "v0.4"])
def test_a_build_counts_as_its_release(monkeypatch, found):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: found)
    require("framework", "0.3.0", "0.10")


@pytest.mark.parametrize("found", ["0.2.99", "0.10", "0.10.0.dev1", "0.30", "1", "dev", ""])
def test_others_are_refused(monkeypatch, found):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: found)
    with pytest.raises(shoal.Error) as caught:
        require("framework", "0.3.0", "0.10")
    assert str(caught.value).endswith(f"from 0.3.0 and below 0.10, but this is {found}.")


def test_a_missing_framework_is_named():
    with pytest.raises(shoal.Error, match=r"needs no-such-framework .* it is not installed"):
        require("no-such-framework", "1", "2")
