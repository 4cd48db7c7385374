"""The tables. A change here needs a migration, and `HEAD` then names it. Times are Unix seconds.

A column keeps its released name. Where a `key` is given, the code knows the column by that.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
)

from podlease.db.columns import Text

HEAD = "0012"

metadata = MetaData()

jobs = Table(
    "jobs",
    metadata,
    Column("id", Integer, primary_key=True),
    # Random, so that installations which share a bucket or a Temporal namespace do not collide.
    Column("key", Text, nullable=False, unique=True),
    Column("name", Text, nullable=False),
    Column("tier", Text, nullable=False),
    Column("engine", Text, nullable=False),
    Column("model", Text),
    # The provider and account of the job's latest lease, or of its first choice until it has one.
    Column("provider", Text, nullable=False),
    Column("account", Text, nullable=False),
    Column("runner", Text, nullable=False),
    Column("brief", JSON, key="definition", nullable=False),
    Column("resumed_from", Integer),
    Column("status", Text, nullable=False),
    # The result, once it is decided. It is written before the release, and the job ends after it.
    Column("verdict", JSON(none_as_null=True), key="result"),
    Column("reason", Text),
    Column("message", Text),
    Column("exit_code", Integer),
    Column("progress", JSON, nullable=False),
    Column("usage", JSON, nullable=False),
    Column("artifacts", JSON, nullable=False),
    # The outputs that did not come home. Null until the job ends, and for a job that podlease 0.1.0 ended.
    Column("missing", JSON(none_as_null=True)),
    # The storage prefix of the snapshot that the job ended with.
    Column("kept", Text, key="snapshot_prefix"),
    Column("out_dir", Text),
    Column("epoch", Integer, nullable=False),
    Column("driver", Text),
    Column("driver_seen_at", Double),
    Column("cancel_asked_at", Double),
    Column("cancel_heard", Boolean, nullable=False),
    Column("last_event", BigInteger, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("ended_at", Double),
    Column("idempotency_key", Text, unique=True),
    Column("request_digest", Text),
    # Encrypted, and erased by the transaction that ends the job.
    Column("sealed_secrets", Text),
    Column("workflow_started_at", Double),
    # When Temporal began the attempt that last took the job.
    Column("turn", Double, key="attempt_started_at"),
    # The USD an hour that the job waits for under the limits, and whether they are now set aside for it.
    Column("room_price", Double, key="reserved_price"),
    Column("room_held", Boolean, key="capacity_reserved"),
    # When the job's files were removed. `freed` is true once none is left, and null until then.
    Column("removed_at", Double),
    Column("freed", Boolean),
    # A member has the id of its group's parent, and a parent has its kind of group.
    Column("parent", Integer),
    Column("group_kind", Text),
    # The job's sweep and `--set` values.
    Column("parameters", JSON(none_as_null=True)),
    # The name and id of the user who submitted the job. The defaults stand for the server's own token.
    Column("owner", Text, nullable=False, server_default="administrator"),
    Column("owner_id", Integer, nullable=False, server_default="0"),
    # True once the job is in the `counters`, and null until then.
    Column("counted", Boolean),
    Index("jobs_by_status", "status", "id"),
    Index("jobs_by_counted", "counted", "status"),
    Index("jobs_by_owner", "owner_id", "id"),
    sqlite_autoincrement=True,
)

# `leasing.lease.Lease` explains the columns.
leases = Table(
    "leases",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("job_id", Integer, ForeignKey("jobs.id"), nullable=False),
    Column("state", Text, nullable=False),
    Column("token", Text, nullable=False),
    Column("gpu_type", Text),
    Column("cloud", Text),
    Column("price_per_hour", Double, nullable=False),
    Column("agreement", JSON, nullable=False),
    Column("asked_at", Double, nullable=False),
    Column("deadline", Double, nullable=False),
    Column("deadline_limit", Text, nullable=False),
    Column("unclear_at", Double),
    Column("pod_id", Text),
    Column("url", Text),
    Column("data_center", Text),
    Column("listed", Boolean, nullable=False),
    Column("ready_at", Double),
    Column("ended_at", Double),
    Column("end_reason", Text),
    Column("end_message", Text),
    Column("gpu_type_at_fault", Boolean, nullable=False),
    Column("measured", JSON(none_as_null=True)),
    Column("checked", Boolean, nullable=False),
    Column("ordered", Boolean, key="work_sent", nullable=False),
    Column("loaded", Boolean, key="inputs_sent", nullable=False),
    Column("disk_id", Text),
    Column("cursor", BigInteger, nullable=False),
    Column("log_cursor", BigInteger),
    Column("heard_at", Double),
    Column("run_at", Double),
    Column("run_seconds", Double, nullable=False),
    Column("pod_now", Double),
    # Null only if podlease 0.1.0 wrote the row after the migration. The job's then stand for them.
    Column("provider", Text),
    Column("account", Text),
    Column("share_usd", Double),
    Column("traffic_usd", Double, nullable=False, server_default="0"),
    Column("charged_usd", Double),
    Column("given_up_at", Double),
    Index("leases_by_job", "job_id"),
    Index("leases_by_state", "state"),
    Index("leases_by_time", "asked_at"),
    Index("leases_by_end", "ended_at"),
    sqlite_autoincrement=True,
)

# One row for each job that has a parent.
members = Table(
    "members",
    metadata,
    Column("job_id", Integer, ForeignKey("jobs.id"), primary_key=True),
    Column("parent", Integer, nullable=False),
    # Its place in the group, from 1. It is `replaced` once a later job has taken that place.
    Column("number", Integer, nullable=False),
    Column("replaced", Boolean, nullable=False),
    # Counts the members in the order in which they were let start. Null while it waits.
    Column("turn", Integer),
    # The price of its first choice.
    Column("price_per_hour", Double, nullable=False),
    # Shares of the budget go by weight, and one below `least_usd` is not worth a pod.
    Column("weight", Double, nullable=False),
    Column("least_usd", Double, nullable=False),
    # For each reason that it may fail to start with, a digest that members with the same risk have in common.
    Column("start_ups", JSON, nullable=False),
    # The number of its last event that was passed on to the parent.
    Column("relayed", BigInteger, nullable=False),
    Index("members_by_parent", "parent", "number"),
)

# One row for each member of a sharded batch whose share has changed since it was planned.
shares = Table(
    "shares",
    metadata,
    Column("parent", Integer, ForeignKey("jobs.id"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("share", JSON, nullable=False),
)

events = Table(
    "events",
    metadata,
    Column("job_id", Integer, ForeignKey("jobs.id"), primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("lease_id", Text),
    Column("pod_at", Double),
    Column("data", JSON, nullable=False),
    Index("events_by_kind", "job_id", "kind", "number"),
)

# `db.counters` explains these.
counters = Table(
    "counters",
    metadata,
    Column("name", Text, primary_key=True),
    Column("label", Text, primary_key=True),
    Column("total", BigInteger, nullable=False),
)

model_routing = Table(
    "model_routing",
    metadata,
    Column("tier", Text, primary_key=True),
    Column("model_id", Text, nullable=False),
    Column("gpu_type", Text, nullable=False),
    Column("max_rounds", Integer, nullable=False),
    Column("vllm_args", Text),
    Column("target_agents", Integer, nullable=False),
)

users = Table(
    "users",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False),
    # Null once the user is removed. The row stays, so that its limits hold for the jobs that are left.
    Column("token_digest", Text, unique=True),
    Column("admin", Boolean, nullable=False),
    # The USD for each calendar month in UTC, and the most pods at once. Null is no limit.
    Column("monthly_budget", Double),
    Column("max_pods", Integer),
    Column("created_at", Double, nullable=False),
    sqlite_autoincrement=True,
)

# The dashboard's logins. `service.credentials` explains the digest.
logins = Table(
    "logins",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("expires_at", Double, nullable=False),
)

# Counts the admissions under a limit. Each owner has the number of the latest that went to a job of theirs.
owner_turns = Table(
    "owner_turns",
    metadata,
    Column("owner_id", Integer, primary_key=True, autoincrement=False),
    Column("turn", BigInteger, nullable=False),
)

# One row.
installation = Table(
    "installation",
    metadata,
    # Random. It names the task queue and the schedule, so that installations can share a namespace.
    Column("id", Text, primary_key=True),
    Column("key_fingerprint", Text),
    Column("max_pods", Integer),
    Column("max_usd_per_hour", Double),
    Column("has_webhook", Boolean, nullable=False),
)

# The messages that a workflow's history refers to, until their job ends.
messages = Table(
    "messages",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("job_id", Integer, ForeignKey("jobs.id"), nullable=False),
    Column("text", Text, nullable=False),
    Index("messages_by_job", "job_id"),
    sqlite_autoincrement=True,
)

# What the webhook is to be told.
outbox = Table(
    "outbox",
    metadata,
    Column("job_id", Integer, ForeignKey("jobs.id"), primary_key=True),
    # The lease whose deletion is unconfirmed. Empty for the job's end.
    Column("lease_id", Text, primary_key=True),
    Column("at", Double, nullable=False),
    Column("tries", Integer, nullable=False),
    # Null once it is delivered or given up.
    Column("due_at", Double),
    Index("outbox_by_due", "due_at"),
)

# The files of the Batch API. An id begins with the time, so ids are in the order in which they were made.
batch_files = Table(
    "batch_files",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner_id", Integer, nullable=False),
    Column("purpose", Text, nullable=False),
    Column("filename", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    # The storage key of its content.
    Column("key", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    # From this time on, its content and its row may be deleted.
    Column("expires_at", Double),
    # An output or error file is stored among the files of this job.
    Column("job_id", Integer, ForeignKey("jobs.id")),
    # False until its content is stored, and once it is deleted.
    Column("listed", Boolean, nullable=False),
    Index("batch_files_by_owner", "owner_id", "id"),
    Index("batch_files_by_expiry", "expires_at"),
    Index("batch_files_by_job", "job_id"),
)

# The batches of the Batch API. Their ids are made as the files' are.
batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner_id", Integer, nullable=False),
    Column("input_file_id", Text, nullable=False),
    Column("request", JSON, nullable=False),
    Column("idempotency_key", Text, unique=True),
    Column("created_at", Double, nullable=False),
    # The end of its completion window.
    Column("expires_at", Double, nullable=False),
    Column("cancel_asked_at", Double),
    # The count of its requests, once its file has passed the check.
    Column("requests", Integer),
    Column("job_id", Integer, ForeignKey("jobs.id")),
    # A server is working on it, and no other does until this time.
    Column("claimed_until", Double),
    # Its last status, counts, errors and files' ids. This is set together with `ended_at`.
    Column("outcome", JSON(none_as_null=True)),
    Column("ended_at", Double),
    Index("batches_by_owner", "owner_id", "id"),
    Index("batches_by_end", "ended_at"),
)
