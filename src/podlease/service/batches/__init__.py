"""OpenAI's Batch API on top of ordinary jobs: its files, its batches, and the work that moves a batch along."""
