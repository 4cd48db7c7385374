"""Adds the tables of the Batch API."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, ForeignKey, Integer, Text

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.create_table(
        "batch_files",
        Column("id", Text, primary_key=True),
        Column("owner_id", Integer, nullable=False),
        Column("purpose", Text, nullable=False),
        Column("filename", Text, nullable=False),
        Column("size", BigInteger, nullable=False),
        Column("key", Text, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("expires_at", Double),
        Column("job_id", Integer, ForeignKey("jobs.id")),
        Column("listed", Boolean, nullable=False),
    )
    op.create_index("batch_files_by_owner", "batch_files", ["owner_id", "id"])
    op.create_index("batch_files_by_expiry", "batch_files", ["expires_at"])
    op.create_index("batch_files_by_job", "batch_files", ["job_id"])
    op.create_table(
        "batches",
        Column("id", Text, primary_key=True),
        Column("owner_id", Integer, nullable=False),
        Column("input_file_id", Text, nullable=False),
        Column("request", JSON, nullable=False),
        Column("idempotency_key", Text, unique=True),
        Column("created_at", Double, nullable=False),
        Column("expires_at", Double, nullable=False),
        Column("cancel_asked_at", Double),
        Column("requests", Integer),
        Column("job_id", Integer, ForeignKey("jobs.id")),
        Column("claimed_until", Double),
        Column("outcome", JSON(none_as_null=True)),
        Column("ended_at", Double),
    )
    op.create_index("batches_by_owner", "batches", ["owner_id", "id"])
    op.create_index("batches_by_end", "batches", ["ended_at"])
