"""Supervision for ordinary Ray jobs.

`driver` and `worker` live in the job's own processes. Each worker gets a `parent`, and all parents report to
the job's `hub`, which answers the `shoal` commands as an agent would.
"""
