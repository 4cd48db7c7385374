"""What runs a job's story: this process, or Temporal."""
