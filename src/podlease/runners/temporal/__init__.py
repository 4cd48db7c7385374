"""Runs jobs durably: the story as a Temporal workflow, and its steps as activities on any number of workers."""

from importlib.util import find_spec

from podlease.errors import missing_extra

if not find_spec("temporalio"):
    raise missing_extra("server", "Running a server or a worker")
