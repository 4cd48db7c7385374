"""Adds users and their logins, and gives each job an owner. The administrator owns the jobs that exist."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, Text

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("jobs", Column("owner", Text, nullable=False, server_default="administrator"))
    op.add_column("jobs", Column("owner_id", Integer, nullable=False, server_default="0"))
    op.create_index("jobs_by_owner", "jobs", ["owner_id", "id"])
    op.create_table(
        "users",
        Column("id", Integer, primary_key=True),
        Column("name", Text, nullable=False),
        Column("token_digest", Text, unique=True),
        Column("admin", Boolean, nullable=False),
        Column("monthly_budget", Double),
        Column("max_pods", Integer),
        Column("created_at", Double, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "logins",
        Column("digest", Text, primary_key=True),
        Column("expires_at", Double, nullable=False),
    )
    op.create_table(
        "owner_turns",
        Column("owner_id", Integer, primary_key=True, autoincrement=False),
        Column("turn", BigInteger, nullable=False),
    )
