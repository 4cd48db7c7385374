"""A database of release 0.1.0 is upgraded, even while a controller of that release goes on writing to it."""

import contextlib

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import JSON, MetaData, insert, text

from podlease.db.connections import Connections
from podlease.db.database import Database
from podlease.db.reports.totals import reaped_count

OWNERS = {1: ("runpod", "first-account"), 2: ("local", "")}


def empty_value(kind):
    return {} if isinstance(kind, JSON) else kind.python_type()


class OldController:
    """Writes rows through the tables as 0.1.0 knows them."""

    def __init__(self, url):
        self.connections, self._metadata = Connections(url), MetaData()
        config = Config()
        config.set_main_option("script_location", "podlease.db:migrations")
        with self.connections.write() as connection:
            config.attributes["connection"] = connection
            command.upgrade(config, "0001")
            self._metadata.reflect(connection)
        assert "provider" not in self._metadata.tables["leases"].c

    def add(self, name, **values):
        """The required columns that are not given get the empty value of their type."""
        table = self._metadata.tables[name]
        required = [column for column in table.c if not (column.nullable or column.primary_key)]
        row = {column.name: empty_value(column.type) for column in required} | values
        with self.connections.write() as connection:
            connection.execute(insert(table), row)


@pytest.fixture
def old(url):
    controller = OldController(url)
    for job_id, (provider, account) in OWNERS.items():
        controller.add("jobs", id=job_id, key=f"key-{job_id}", provider=provider, account=account)
        controller.add("leases", id=f"before-{job_id}", job_id=job_id, state="open")
    yield controller
    controller.connections.close()


@pytest.fixture
def upgraded(old, url):
    db = Database.open(url, float)
    yield db
    db.close()


def stored(db):
    with db.connections.read() as connection:
        rows = connection.execute(text("SELECT id, provider, account FROM leases"))
        return {lease_id: (provider, account) for lease_id, provider, account in rows}


def test_the_migration_puts_the_jobs_provider_and_account_on_each_lease(upgraded):
    assert stored(upgraded) == {"before-1": OWNERS[1], "before-2": OWNERS[2]}


def test_a_lease_that_the_old_release_writes_afterwards_reads_as_its_jobs(old, upgraded):
    old.add("leases", id="after", job_id=1, state="open", asked_at=100)
    assert stored(upgraded)["after"] == (None, None)
    assert [(each.provider, each.account) for each in upgraded.leases.of_job(1)] == [OWNERS[1]] * 2
    assert [each.id for each in upgraded.leases.unclosed("runpod")] == ["before-1", "after"]
    assert upgraded.leases.providers_asked_since(50) == {"runpod"}


def test_the_pods_that_the_old_release_reaped_are_still_counted(old, url):
    for number, kind in enumerate(("reaped", "log", "reaped")):
        old.add("events", job_id=1, number=number, kind=kind)
    with contextlib.closing(Database.open(url, float)) as db:
        assert reaped_count(db) == 2
