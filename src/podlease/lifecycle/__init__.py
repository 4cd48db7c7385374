"""A job's story, its steps, the watchdogs and the reaper."""
