"""The dashboard: pages rendered here from the database."""

from podlease.server.dashboard.routes import mount

__all__ = ["mount"]
