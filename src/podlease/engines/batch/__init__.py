"""The `batch` engine: one model call for each row of an input that the controller has checked."""
