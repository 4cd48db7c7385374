"""OpenAI's Batch API under /v1: its files, batches and models."""
