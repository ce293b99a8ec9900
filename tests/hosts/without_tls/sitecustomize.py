"""With this folder on PYTHONPATH, a run's links have no TLS. It is a control, for a test and a benchmark."""

from shoal._net import handshake

handshake.dial.__kwdefaults__["is_plain"] = True
