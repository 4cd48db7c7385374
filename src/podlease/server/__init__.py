"""The HTTP API and the dashboard. Needs the `server` extra."""
