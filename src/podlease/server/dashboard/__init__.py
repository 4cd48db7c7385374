"""The dashboard: pages rendered here from the database, and the costs that `podlease costs` asks for."""

from podlease.server.dashboard.routes import mount

__all__ = ["mount"]
