"""Run an LLM job on a GPU pod rented for that job alone."""
