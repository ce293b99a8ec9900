"""What SkyRL needs before it can be imported here. Ray's workers get it too, through PYTHONPATH."""

import sys
import types
import typing

if sys.version_info < (3, 12):  # where pydantic refuses the TypedDict that SkyRL gives it
    import typing_extensions

    typing.TypedDict = typing_extensions.TypedDict

# A CUDA package, which only a forward pass uses.
padding = sys.modules["flash_attn.bert_padding"] = types.ModuleType("flash_attn.bert_padding")
padding.pad_input = padding.unpad_input = None
