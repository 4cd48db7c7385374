import html
import re

import httpx
import pytest
from support.server import TOKEN, idle_server
from support.stored_jobs import HOUR, MIDNIGHT

from podlease.settings import Settings
from podlease.world import World


class Clock:
    def __init__(self):
        self.now = MIDNIGHT + 12 * HOUR

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def front(tmp_path, clock):
    """The real HTTP front at noon of a fixed day. Its `http` carries the token in a header."""
    with idle_server(Settings(home=tmp_path / "server"), world=World(now=clock)) as served:
        yield served


@pytest.fixture
def db(front):
    return front.db


@pytest.fixture
def words(front):
    """A page as its reader sees it."""

    def read(path, status=200):
        answer = front.http.get(path)
        assert (answer.status_code, answer.headers["Content-Type"]) == (status, "text/html; charset=utf-8")
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", answer.text)).split())

    return read


@pytest.fixture
def visitor(front):
    """A client with a cookie jar and no token."""
    with httpx.Client(base_url=front.url, timeout=120, trust_env=False, verify=False) as client:
        yield client


@pytest.fixture
def member(visitor):
    assert visitor.post("/login", data={"token": TOKEN}).status_code == 303
    return visitor
