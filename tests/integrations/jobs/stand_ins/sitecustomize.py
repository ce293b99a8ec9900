"""Runs first in every Python process of a job, Ray's daemons too, so it imports nothing heavy."""

import importlib
import os

import cpu_for_cuda
import witness

cpu_for_cuda.install(os.environ["JOB_PACKAGES"].split())
witness.install()
for name in os.environ["JOB_SITE"].split():
    importlib.import_module(name)
