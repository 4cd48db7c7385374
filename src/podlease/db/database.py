"""The database, as one object with a member for each group of tables."""

from collections.abc import Callable
from typing import Self

from podlease.db.admission import Admission
from podlease.db.batch_files import BatchFiles
from podlease.db.batches import Batches
from podlease.db.connections import Connections
from podlease.db.events import Events
from podlease.db.installation import Installation
from podlease.db.jobs import Jobs
from podlease.db.leases import Leases
from podlease.db.outbox import Outbox
from podlease.db.removals import Removals
from podlease.db.shares import Shares
from podlease.db.tiers import Tiers
from podlease.db.users import Logins, Users
from podlease.db.workflows import Workflows


class Database:
    """All that the controller reads and writes. A write that takes an `epoch` holds only for the job's driver."""

    def __init__(self, connections: Connections, now: Callable[[], float]) -> None:
        self.connections, self.now = connections, now
        self.admission = Admission(connections)
        self.jobs = Jobs(connections, now)
        self.leases = Leases(connections, self.admission)
        self.events = Events(connections, now)
        self.removals = Removals(connections, now)
        self.shares = Shares(connections)
        self.tiers = Tiers(connections)
        self.users = Users(connections, now)
        self.logins = Logins(connections, now)
        self.installation = Installation(connections)
        self.workflows = Workflows(connections, now)
        self.outbox = Outbox(connections, now)
        self.batches = Batches(connections, now)
        self.batch_files = BatchFiles(connections, now)

    @classmethod
    def open(cls, url: str, now: Callable[[], float]) -> Self:
        """Connect, and migrate the database if it is new or older than this podlease."""
        connections = Connections(url)
        try:
            connections.migrate()
        except BaseException:
            connections.close()
            raise
        return cls(connections, now)

    def close(self) -> None:
        self.connections.close()
