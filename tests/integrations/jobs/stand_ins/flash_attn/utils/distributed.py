"""OpenRLHF imports this for ring attention, which no test uses."""

all_gather = None
