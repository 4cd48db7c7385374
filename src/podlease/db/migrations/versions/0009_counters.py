"""Adds the counters behind `/metrics`. A server moves the existing jobs into them in the background."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Text

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("jobs", Column("counted", Boolean))
    op.create_index("jobs_by_counted", "jobs", ["counted", "status"])
    op.create_table(
        "counters",
        Column("name", Text, primary_key=True),
        Column("label", Text, primary_key=True),
        Column("total", BigInteger, nullable=False),
    )
    # Job by job through the index, because one job's log can outnumber all other events.
    op.execute(
        "INSERT INTO counters (name, label, total) SELECT 'reaped', '', count(*) FROM events "
        "WHERE job_id IN (SELECT id FROM jobs) AND kind = 'reaped'"
    )
