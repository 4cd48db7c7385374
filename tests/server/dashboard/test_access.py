import re

import pytest
from support.server import TOKEN
from support.stored_jobs import MIDNIGHT, add_job, add_pod

from podlease.service.access import ADMINISTRATOR
from podlease.service.credentials import LOGIN_SECONDS, Credentials

COOKIE = "podlease_session"


def form_key(client):
    return re.search(r'name="key" value="(\w+)"', client.get("/").text)[1]


def test_without_a_login_there_is_only_the_form(visitor, db):
    job = add_job(db, "private-name")
    for path in ("/", "/jobs/1", "/jobs/2", "/jobs/1/log", "/jobs/1/artifacts/1", "/?show=nonsense"):
        answer = visitor.get(path, headers={"Authorization": "Bearer wrong"})
        assert answer.status_code == 401 and 'type="password"' in answer.text
        assert "private-name" not in answer.text
    assert visitor.post("/jobs/1/cancel").status_code == 401
    assert not db.jobs.get(job).ended


def test_the_cookie_is_not_the_token_and_opens_only_the_dashboard(visitor):
    assert "does not know that token" in visitor.post("/login", data={"token": "wröng"}).text
    assert visitor.post("/login").status_code == 401
    assert not visitor.cookies

    cookie = visitor.post("/login", data={"token": f" {TOKEN}\n"}).headers["Set-Cookie"]

    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and "Secure" not in cookie
    assert TOKEN not in cookie + visitor.get("/").raise_for_status().text
    as_token = {"Authorization": f"Bearer {visitor.cookies[COOKIE]}"}
    for path in ("/api/jobs", "/api/costs", "/metrics"):
        assert visitor.get(path, headers=as_token).status_code == 401


def test_behind_https_the_cookie_is_secure(visitor):
    answer = visitor.post("/login", data={"token": TOKEN}, headers={"Origin": "https://pods.example"})
    assert "Secure" in answer.headers["Set-Cookie"]


@pytest.mark.parametrize(
    ("then", "lands"),
    [("/jobs/7?log=3", "/jobs/7?log=3"), ("//other.example", "/"), ("/\\other.example", "/"), ("/\n", "/")],
)
def test_a_login_leads_back_to_a_page_of_the_dashboard_only(visitor, then, lands):
    assert visitor.post("/login", data={"token": TOKEN, "then": then}).headers["Location"] == lands


def test_a_login_ends_with_time(member, clock):
    clock.now += LOGIN_SECONDS - 1
    assert member.get("/").status_code == 200
    clock.now += 1
    assert member.get("/").status_code == 401


def test_a_login_holds_on_any_server_with_the_same_token(member, front):
    login, context = member.cookies[COOKIE], front.state.context
    assert Credentials(context, TOKEN).principal_of_login(login) == ADMINISTRATOR
    assert Credentials(context, "a new token").principal_of_login(login) is None


def test_log_out_ends_that_login_on_the_server_and_no_other(member, front):
    other, copied = front.state.credentials.begin_login(TOKEN), member.cookies[COOKIE]
    assert member.post("/logout", data={"key": form_key(member)}).status_code == 303
    assert member.get("/", headers={"Cookie": f"{COOKIE}={copied}"}).status_code == 401
    assert member.get("/", headers={"Cookie": f"{COOKIE}={other}"}).status_code == 200


def test_log_out_works_from_a_tab_that_is_older_than_a_second_login(member):
    first, old_tabs_key = member.cookies[COOKIE], form_key(member)
    member.post("/login", data={"token": TOKEN})
    second = member.cookies[COOKIE]

    assert member.post("/jobs/1/cancel", data={"key": old_tabs_key}).status_code == 403
    assert member.post("/logout", data={"key": old_tabs_key}).status_code == 303

    for login in (first, second):
        assert member.get("/", headers={"Cookie": f"{COOKIE}={login}"}).status_code == 401


def test_a_form_needs_its_own_sessions_key_and_origin(member, db):
    job, key = add_job(db), form_key(member)

    for path in ("/jobs/1/cancel", "/logout"):
        for data in ({}, {"key": key[::-1]}, {"key": "ü"}):
            assert member.post(path, data=data).status_code == 403
        assert (
            member.post(path, data={"key": key}, headers={"Sec-Fetch-Site": "same-site"}).status_code == 403
        )
        member.get(path)  # No GET changes anything.
    assert (
        member.post("/login", data={"token": TOKEN}, headers={"Sec-Fetch-Site": "cross-site"}).status_code
        == 403
    )
    assert not db.jobs.get(job).ended

    assert member.post("/jobs/1/cancel", data={"key": key}).headers["Location"] == "/jobs/1"
    assert db.jobs.get(job).status == "cancelled"
    member.post("/logout", data={"key": key})
    assert member.get("/").status_code == 401


def test_the_header_does_instead_of_a_login_and_no_page_shows_a_pods_token(front, db):
    job = add_job(db)
    add_pod(db, job, MIDNIGHT)
    for path in ("/", "/jobs/1"):
        answer = front.http.get(path).raise_for_status()
        assert db.leases.of_job(job)[0].token not in answer.text
        assert answer.headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")
        assert answer.headers["Cache-Control"] == "no-store"
    assert front.http.post("/jobs/1/cancel").status_code == 303
    assert db.jobs.get(job).status == "cancelled"
