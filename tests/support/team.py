"""Users of a test's server."""

from support.server import api_client


def add_user(api, name, **settings):
    """Adds a user through the API, and gives a client that has their token."""
    answer = api.http.post("/api/users", json={"name": name, **settings})
    assert answer.status_code == 201, answer.text
    return api_client(api.url, answer.json()["token"])


def token_of(client):
    return client.headers["Authorization"].removeprefix("Bearer ")
