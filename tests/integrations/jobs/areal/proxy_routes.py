"""Starts one proxy worker's server on loopback, and prints how it answers each path, without a key."""

import json
import os
import sys

import requests

from shoal.integrations.areal._proxy import Proxy

os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
address, (port, _) = Proxy(None, None, 2).place()
codes = {path: requests.post(f"http://{address}:{port}{path}", json={}, timeout=30) for path in sys.argv[1:]}
print("codes:", json.dumps({path: reply.status_code for path, reply in codes.items()}))
