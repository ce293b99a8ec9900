"""The driver's costs with up to 1,280 simulated hosts, beside real test hosts at a size that both reach."""

import benchmarks.hosts  # noqa: F401 - it puts the test hosts on the path
