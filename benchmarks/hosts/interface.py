"""The counters of this test host's only way to the others. They include the packets' headers."""

from typing import Any

import psutil


def counters() -> Any:
    return psutil.net_io_counters(pernic=True)["eth0"]
