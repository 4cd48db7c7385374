"""Offers, demands and agreements: podlease's one way to talk about hardware (Golem's GAP-35)."""

from podlease.market.constraints import ConstraintError
from podlease.market.matching import evaluate

__all__ = ["ConstraintError", "evaluate"]
