"""A quantization that rounds each linear layer as it loads. vLLM's own all need compiled kernels."""

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig


class Int16Linear(UnquantizedLinearMethod):
    def process_weights_after_loading(self, layer):
        scale = layer.weight.abs().max() / 32767
        layer.weight = torch.nn.Parameter((layer.weight / scale).round().short(), requires_grad=False)
        layer.scale = torch.nn.Parameter(scale, requires_grad=False)

    def apply(self, layer, x, bias=None):
        return torch.nn.functional.linear(x, layer.weight * layer.scale, bias)


class Int16(QuantizationConfig):
    get_name = staticmethod(lambda: "int16")
    get_supported_act_dtypes = staticmethod(lambda: [torch.float32])
    get_min_capability = staticmethod(lambda: 0)
    get_config_filenames = staticmethod(list)
    from_config = classmethod(lambda cls, config: cls())

    def get_quant_method(self, layer, prefix):
        return Int16Linear() if isinstance(layer, LinearBase) else None
