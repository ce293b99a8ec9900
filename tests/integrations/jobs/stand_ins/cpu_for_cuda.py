"""Has a framework's modules, as they are imported, name the CPU and gloo where they name CUDA and NCCL.

Only the given packages are read that way, so torch, vLLM and Shoal see no false GPU.
"""

import ast
import hashlib
import marshal
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path

from after_import import after_import

WORDS = {
    "cuda": "cpu",
    "cuda:0": "cpu",
    "nccl": "gloo",
    "cpu:gloo,cuda:nccl": "gloo",
    "cuda:nccl,cpu:gloo": "gloo",
    "flash_attention_2": "sdpa",
}
ATTRIBUTE = "cuda_on_cpu"  # of torch, its tensors and its modules, in place of `cuda`


def install(packages):
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder(packages))


class _Rewriter(ast.NodeTransformer):
    def visit_Constant(self, node):
        if isinstance(node.value, str):
            node.value = WORDS.get(node.value, node.value)
        return node

    def visit_JoinedStr(self, node):
        if node.values and getattr(node.values[0], "value", None) == "cuda:":
            return ast.copy_location(ast.Constant("cpu"), node)
        return self.generic_visit(node)

    def visit_Attribute(self, node):
        if node.attr == "cuda" and getattr(node.value, "attr", None) != "backends":
            node.attr = ATTRIBUTE
        return self.generic_visit(node)

    def visit_Call(self, node):
        if ast.unparse(node.func) == "torch.device" and node.args and ast.unparse(node.args[0]) == "'cuda'":
            node.args, node.keywords = node.args[:1], []  # without its index
        return self.generic_visit(node)

    def visit_keyword(self, node):
        if node.arg == "pin_memory":
            node.value = ast.copy_location(ast.Constant(False), node.value)
        return self.generic_visit(node)


class _Loader(SourceFileLoader):
    def get_code(self, name):
        """Python's own cache must keep the module as it was written."""
        source = self.get_data(self.path)
        key = hashlib.sha256(Path(__file__).read_bytes() + os.fsencode(self.path) + source).hexdigest()
        cached = Path(sys.prefix, "rewritten", key)
        if not cached.exists():
            code = self.source_to_code(_Rewriter().visit(ast.parse(source)), self.path)
            cached.parent.mkdir(exist_ok=True)
            (own := cached.with_suffix(f".{os.getpid()}")).write_bytes(marshal.dumps(code))
            own.replace(cached)
        return marshal.loads(cached.read_bytes())


class _Finder:
    def __init__(self, packages):
        self._prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name, path, target=None):
        if not f"{name}.".startswith(self._prefixes):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec


@after_import("torch")
def _add_device(torch):
    import cuda_on_cpu

    setattr(torch, ATTRIBUTE, cuda_on_cpu)
    for kind in torch.Tensor, torch.nn.Module:
        setattr(kind, ATTRIBUTE, lambda self, *_, **__: self)
    torch.Tensor.pin_memory = lambda self, *_, **__: self


@after_import("vllm.v1.worker.cpu_worker")
def _keep_the_cache_small(module):
    """vLLM's own setting counts whole gigabytes, and a test has up to four engines."""
    module.CPUWorker.determine_available_memory = lambda worker: min(
        max(worker.model_config.max_model_len, 1024) << 16, 256 << 20
    )


@after_import("vllm.platforms.cpu")
def _keep_one_worker_in_the_core(module):
    """As on a GPU. On a CPU, vLLM starts one more process, only to bind its threads."""
    stock = module.CpuPlatform.check_and_update_config

    def check_and_update_config(config):
        asked = config.parallel_config.distributed_executor_backend
        stock(config)
        if asked == "uni":
            config.parallel_config.distributed_executor_backend = asked

    module.CpuPlatform.check_and_update_config = staticmethod(check_and_update_config)


@after_import("vllm.distributed.device_communicators.pynccl")
def _broadcast_over_gloo(pynccl):
    import pynccl_on_gloo

    pynccl.PyNcclCommunicator = pynccl_on_gloo.Communicator


@after_import("vllm.platforms")
def _choose_the_cpu(platforms):
    """Older releases go by their wheel's name alone."""
    platforms.builtin_platform_plugins["cpu"] = lambda: "vllm.platforms.cpu.CpuPlatform"
