"""Gives a lease the cost of its pod's traffic, and the amount that its provider has charged."""

from alembic import op
from sqlalchemy import Column, Double

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.add_column("leases", Column("traffic_usd", Double, nullable=False, server_default="0"))
    op.add_column("leases", Column("charged_usd", Double))
