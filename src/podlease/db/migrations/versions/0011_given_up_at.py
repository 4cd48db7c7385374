"""Records when a pod was given up, so that a late deletion can be told from one that is under way."""

from alembic import op
from sqlalchemy import Column, Double

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.add_column("leases", Column("given_up_at", Double))
