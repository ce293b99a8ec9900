"""What an adapter says of a framework that it does not fit."""

import pytest

import shoal
from shoal.integrations._interface import require


def test_optional_parameters_may_be_added():
    require("text", {"textwrap:TextWrapper.wrap": ["text"], "textwrap:fill": ["text"], "string:digits": []})


def test_all_that_differs_is_listed_once():
    interface = {
        "no_such_framework.a:One": [],
        "no_such_framework.b:Other": [],
        "textwrap:TextWrapper.gone": ["text"],
        "textwrap:dedent": ["text", "depth"],
        "textwrap:indent": ["text"],
    }
    with pytest.raises(shoal.Error) as caught:
        require("Text", interface)
    assert str(caught.value).splitlines()[:-1] == [
        "Shoal's adapter does not fit the Text that is installed:",
        "  No module named 'no_such_framework'",
        "  it has no textwrap:TextWrapper.gone",
        "  textwrap:dedent does not take depth",
        "  textwrap:indent also needs prefix",
    ]
