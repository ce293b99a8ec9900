"""SkyRL's package hands pydantic a kind of TypedDict that it takes only from Python 3.12 on."""

import sys
import typing

import typing_extensions

if sys.version_info < (3, 12):
    typing.TypedDict = typing_extensions.TypedDict
