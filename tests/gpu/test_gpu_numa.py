"""Shoal finds a GPU's node by way of NVML and a mask. This goes from the device that CUDA itself opens."""

import os
from pathlib import Path

import pytest
import torch
from gpu_actors import IS_REAL
from prelude import Actor

from shoal._util.ranges import numbers_in


@pytest.mark.skipif(not IS_REAL, reason="the stand-in has no PCI address")
def test_a_worker_runs_on_the_cpus_beside_its_gpu(cluster):
    def look():
        gpu = torch.cuda.get_device_properties(0)
        if not hasattr(gpu, "pci_bus_id"):
            return None
        return (
            f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0",
            os.sched_getaffinity(0),
        )

    allowed = os.sched_getaffinity(0)
    for position in range(torch.cuda.device_count()):
        mesh = cluster.spawn(Actor, gpus=[position], threads=1)()
        [found] = mesh.all(Actor.run)(look).result()
        mesh.stop()
        if not found or not (near := Path("/sys/bus/pci/devices", found[0], "local_cpulist")).exists():
            pytest.skip("this torch, or this machine's sysfs, does not say where a GPU is")
        assert found[1] == (numbers_in(near.read_text()) & allowed or allowed)
