"""A host with several NUMA nodes: a stand-in for NVML, and the part of sysfs that says where things are."""

import os
import subprocess

# GPU 0 is at bus 3B and GPU 1 at AF. With MIG set, GPU 1 has a MIG device; with UNLIKE, it is another model.
_NVML = """
    #include <cstdio>
    #include <cstdlib>
    struct Pci { char legacy[16]; unsigned numbers[5]; char address[32]; };
    extern "C" {
    int nvmlInit_v2() { return 0; }
    int nvmlShutdown() { return 0; }
    int nvmlDeviceGetCount_v2(unsigned* count) { *count = 2; return 0; }
    int nvmlDeviceGetHandleByIndex_v2(unsigned index, long* out) { *out = index; return 0; }
    int nvmlDeviceGetUUID(long device, char* text, unsigned size) {
        return snprintf(text, size, device < 2 ? "GPU-%ld-ab" : "MIG-%ld-ab", device) < 0;
    }
    int nvmlDeviceGetName(long device, char* text, unsigned size) {
        return snprintf(text, size, "Model %ld", getenv("UNLIKE") ? device : 0) < 0;
    }
    int nvmlDeviceGetPciInfo_v3(long device, Pci* out) {
        return snprintf(out->address, 32, "00000000:%s:00.0", device ? "AF" : "3B") < 0;
    }
    int nvmlDeviceGetMaxMigDeviceCount(long, unsigned* count) { *count = 7; return 0; }
    int nvmlDeviceGetMigDeviceHandleByIndex(long device, unsigned index, long* out) {
        *out = 9;
        return getenv("MIG") && device == 1 && index == 3 ? 0 : 6;
    }
    }
"""

# Every Python on the host reads that tree for "/": its driver, or its host daemon.
_SITE = """
import functools, os
from shoal._engines.hosts import host
host.topology_of = functools.partial(host.topology_of, root=os.path.dirname(__file__))
"""


def write_sysfs(root, cpus, gpus=()):
    """`cpus` has the list of each node, and `gpus` the node of each."""
    files = {f"devices/system/node/node{node}/cpulist": some for node, some in enumerate(cpus)}
    files["devices/system/node/online"] = f"0-{len(cpus) - 1}"
    files |= {
        f"bus/pci/devices/0000:{bus}:00.0/numa_node": node
        for bus, node in zip(["3b", "af"], gpus, strict=False)
    }
    for name, text in files.items():
        (path := root / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


def make(root):
    """Returns its variables. GPU 0 is on node 1, which has this machine's last CPU, and GPU 1 on node 0."""
    *others, last = sorted(os.sched_getaffinity(0))
    write_sysfs(root, [others[-1], last, ""], [1, 0])
    compiler = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", root / "libnvidia-ml.so.1"]
    subprocess.run(compiler, input=_NVML, text=True, check=True)
    (root / "sitecustomize.py").write_text(_SITE)
    return {"LD_LIBRARY_PATH": str(root), "PYTHONPATH": str(root)}
