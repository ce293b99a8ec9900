"""NIXL, which is too heavy for the tests' own environment."""

import sysconfig


def nixl_folder():
    """To put on a path."""
    from frameworks import python_with

    return sysconfig.get_path("purelib", "venv", {"base": python_with("nixl").parents[1]})


def ucx_on(interface):
    """Variables that keep UCX to TCP on this one and off stdout, and NIXL quiet."""
    return {
        "UCX_TLS": "tcp",
        "UCX_NET_DEVICES": interface,
        "UCX_LOG_FILE": "stderr",
        "NIXL_LOG_LEVEL": "ERROR",
    }
