"""The dashboard in a real browser. The first test runs all of a team's installation, on loopback."""

import contextlib
import zipfile

import pytest
from selenium.common.exceptions import WebDriverException
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from support.browser import open_browser
from support.cli import until
from support.https_proxy import https_proxy
from support.postgres import postgres_url  # noqa: F401
from support.server import TOKEN, Server, idle_server
from support.stored_jobs import MIDNIGHT, add_events, add_job, add_pod, log

from podlease.market import properties
from podlease.settings import Settings
from podlease.shared.messages import Result

MARKUP = """</title></samp>"'><img src=x onerror="window.ran=1"><script>window.ran=1</script>"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("browser")


@pytest.fixture(scope="module")
def browser(folder):
    with open_browser(folder) as opened:
        yield opened


def click(browser, selector):
    browser.find_element(By.CSS_SELECTOR, selector).click()


def press(browser, key):
    browser.switch_to.active_element.send_keys(key)


def shows(browser, selector, text):
    def shown():
        with contextlib.suppress(WebDriverException):  # the page is loading, or being patched
            return text in browser.find_element(By.CSS_SELECTOR, selector).text

    until(shown, 200, f"{text!r} in {selector}")


def log_in(browser, url):
    browser.get(f"{url}/login")
    browser.delete_all_cookies()
    browser.get(url)
    browser.find_element(By.ID, "token").send_keys(TOKEN, Keys.ENTER)
    shows(browser, "#billing", " ")


def test_a_user_follows_a_job_on_postgres_and_minio_through_an_https_proxy(
    browser,
    folder,
    tmp_path,
    postgres_url,  # noqa: F811
    bucket_env,
    minio,
):
    gate = tmp_path / "gate"
    script = f"""
        echo kept > "$PODLEASE_OUTPUT_DIR/partial.txt"; echo progress=1/9
        until [ -e '{gate}' ]; do sleep 0.2; done
        echo past the gate; echo progress=2/9; sleep 280"""
    env = {"PODLEASE_DATABASE_URL": postgres_url, **bucket_env}
    with Server(tmp_path / "server", env) as server, https_proxy(tmp_path / "proxy", server.url) as url:
        job = server.submit(name="watched", gpu="none", run=script)
        log_in(browser, url)
        assert [cookie["secure"] for cookie in browser.get_cookies()] == [True]
        assert browser.execute_script("return document.cookie") == ""
        shows(browser, "#billing .pods", "watched")
        click(browser, f'#jobs a[href="/jobs/{job}"]')
        shows(browser, "#progress", "1/9")

        browser.execute_script("window.sameLoad = true")
        question = browser.find_element(By.ID, "cancel")
        for dismiss in (
            lambda: click(browser, "#cancel a"),
            lambda: press(browser, Keys.ESCAPE),
            lambda: click(browser, "h1"),
        ):
            click(browser, "#cancel summary")
            assert question.get_property("open")
            dismiss()
            assert not question.get_property("open")
        click(browser, "#cancel summary")
        gate.touch()
        shows(browser, "#log", "past the gate")
        shows(browser, "#progress", "2/9")
        assert browser.execute_script("return window.sameLoad")
        click(browser, "#cancel button")  # the confirmation has stayed open through the updates

        shows(browser, "#status", "cancelled")
        shows(browser, "#artifacts", "partial.txt")
        assert [pod["state"] for pod in server.job(job)["pods"]] == ["gone"]
        assert minio.client.list_objects_v2(Bucket=bucket_env["MINIO_BUCKET"])["KeyCount"]
        shows(browser, "#artifacts", f"PODLEASE_URL={url} podlease fetch {job}")
        click(browser, '#artifacts a[href$=".zip"]')
        until(lambda: zipfile.is_zipfile(folder / "downloads" / f"job-{job}.zip"), what="the download")
        assert zipfile.Path(folder / "downloads" / f"job-{job}.zip", "partial.txt").read_text() == "kept\n"

        again = "fetch('/login', {method: 'POST', body: new URLSearchParams({token: arguments[0]})})"
        assert browser.execute_script(f"return {again}.then((answer) => answer.ok)", TOKEN)
        click(browser, "#logout")
        shows(browser, "h1", "Log in")
        browser.get(url)
        shows(browser, "h1", "Log in")


def test_focus_and_a_half_typed_search_outlast_a_job_that_arrives(browser, front, db):
    wanted = add_job(db, "wanted")
    log_in(browser, front.url)
    browser.find_element(By.NAME, "q").send_keys("NEWC")
    browser.execute_script("document.querySelector('#jobs td a').focus()")
    add_pod(db, add_job(db, "newcomer"), MIDNIGHT)
    shows(browser, "#jobs", "newcomer")
    assert browser.find_element(By.NAME, "q").get_property("value") == "NEWC"
    press(browser, Keys.ENTER)
    shows(browser, "h1", f"{wanted} wanted")


def test_a_reader_of_a_growing_log_keeps_their_place_and_misses_no_line(browser, front, db):
    lease = add_pod(db, job := add_job(db, status="running"), MIDNIGHT)

    def write(start, stop):
        add_events(db, job, lease, *(log(MIDNIGHT, f"line {n}\n") for n in range(start, stop)))

    def in_box(script):
        return browser.execute_script(f"const box = document.querySelector('.log'); {script}")

    def numbers():
        return in_box("return [...box.querySelectorAll('samp')].map((row) => +row.textContent.slice(5))")

    def place_of_line_150():
        return in_box(
            "return Math.round(window.row.getBoundingClientRect().top - box.getBoundingClientRect().top)"
        )

    write(0, 200)
    log_in(browser, front.url)
    browser.get(f"{front.url}/jobs/{job}")
    in_box("window.row = box.querySelectorAll('samp')[150]; box.scrollTop = -600")
    place = place_of_line_150()
    write(200, 1200)
    db.jobs.end(job, 0, Result())
    shows(browser, "#unread", "1,000 new lines")
    assert abs(place_of_line_150() - place) <= 1
    until(lambda: in_box("box.scrollTop = 0") or numbers()[-1] == 1199, what="the rest of the log")
    assert numbers() == [*range(1200)]

    in_box("box.scrollTop = 0; getSelection().selectAllChildren([...box.querySelectorAll('samp')].at(-2))")
    write(1200, 1700)
    shows(browser, "#unread", "500 new lines")
    assert browser.execute_script("return String(getSelection())") == "line 1198"
    click(browser, "#unread")
    until(lambda: numbers() == [*range(1400, 1700)], what="the tail")
    assert not browser.find_element(By.ID, "unread").is_displayed()

    places = []
    for last in (1399, 1099):
        places.append([link.rect["x"] for link in browser.find_elements(By.CSS_SELECTOR, "#log nav a")])
        click(browser, "#log [rel=prev]")
        shows(browser, "#log .log > div > :last-child", f"line {last}")
    assert places[0] == places[1]
    browser.find_element(By.NAME, "find").send_keys("LINE 77", Keys.ENTER)
    shows(browser, "#found", "11 lines")
    click(browser, "#log samp a")
    shows(browser, "#line", "line 77")


def test_what_users_and_pods_wrote_stays_text(browser, folder, front, db):
    job = add_job(db, MARKUP, model=MARKUP)
    facts = dict.fromkeys(("pod_id", "data_center", "end_message"), MARKUP)
    add_pod(db, job, MIDNIGHT, MIDNIGHT + 9, end_reason="stuck", measured={properties.MODEL: MARKUP}, **facts)
    lease = add_pod(db, job, MIDNIGHT + 9, gpu_type=MARKUP)
    page = b'<script>localStorage.ran = 1; fetch("/logout", {method: "POST"})</script>'
    front.complete(job, {"report.html": page, MARKUP: b""})
    log_in(browser, front.url)

    def is_inert():
        return browser.execute_script(
            "return !window.ran && !localStorage.ran && !document.querySelector('main img, main script')"
        )

    shows(browser, "#billing", MARKUP)
    shows(browser, "#jobs", MARKUP)
    assert is_inert()
    click(browser, "#jobs td a")
    for place in ("h1", ".facts", ".pod .note", ".hardware", "#artifacts"):
        shows(browser, place, MARKUP)
    add_events(db, job, lease, log(MIDNIGHT, MARKUP))
    shows(browser, "#log", MARKUP)  # this one came by way of the page's own script
    click(browser, "#artifacts td a")
    saved = folder / "downloads" / "report.html"
    until(lambda: saved.exists() and saved.read_bytes() == page, what="the download")
    assert browser.current_url == f"{front.url}/jobs/{job}" and is_inert()


def test_nothing_sticks_out_of_its_card_and_a_narrow_window_has_targets_for_a_finger(browser, front, db):
    job = add_job(db, "long-name-" * 6, model="an-owner/" + "a-model-" * 8)
    lease = add_pod(db, job, MIDNIGHT, gpu_type="NVIDIA H100 80GB HBM3", state="releasing")
    add_events(db, job, lease, log(MIDNIGHT, "x" * 500))
    front.complete(job, {"folder/" * 20 + "file": b""})
    log_in(browser, front.url)
    sticking_out = """return [...document.querySelectorAll(".card *")].filter(
        (each) => each.getBoundingClientRect().right > each.closest(".card").getBoundingClientRect().right
    ).map((each) => each.tagName)"""
    small = """return [...document.querySelectorAll("a[href], button, summary, input")].filter(
        (each) => each.checkVisibility() && Math.min(each.offsetWidth, each.offsetHeight) < 44
    ).map((each) => each.outerHTML)"""
    for path in ("/", f"/jobs/{job}"):
        browser.get(f"{front.url}{path}")
        for width in (500, 820, 1280):
            browser.set_window_size(width, 800)
            assert browser.execute_script(sticking_out) == [], (path, width)
            assert width > 500 or browser.execute_script(small) == [], path


def test_a_page_that_has_lost_its_server_says_so_and_recovers(browser, tmp_path):
    settings = Settings(home=tmp_path)
    with idle_server(settings) as front:
        log_in(browser, front.url)
        assert browser.title.startswith("Nothing is billing")
    shows(browser, "#stale", "out of date")
    assert browser.title.startswith("Out of date")

    with idle_server(settings, port=int(front.url.rpartition(":")[2])) as front:
        add_pod(front.db, add_job(front.db), front.db.now(), price=0.86)
        shows(browser, "h1", "1 pod billing $0.86 an hour")
        assert not browser.find_element(By.ID, "stale").is_displayed()
