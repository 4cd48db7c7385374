"""A whole debugging session with the real commands, through the emulator's proxy and through a server."""

import contextlib
import os
import re
import termios

import httpx
from support.cli import until
from support.server import TOKEN, idle_server
from support.terminal import Terminal

from podlease.settings import Settings

FULL_SCREEN = """
import curses
def main(screen):
    screen.addstr(0, 0, "%d by %d" % screen.getmaxyx())
    return screen.getkey()
print("pressed", curses.wrapper(main))
"""


def use_the_shell(cli):
    with contextlib.closing(Terminal(cli, "shell", "1")) as terminal:
        until(lambda: termios.tcgetattr(terminal.theirs) != terminal.modes or terminal.process.poll())
        terminal.type("stty size\r")
        terminal.shows("31 97")
        terminal.type("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.1; done; echo re''sized\r")
        terminal.resize(40, 120)
        terminal.shows("resized")
        terminal.type("sh -c 'echo a$0; exec sleep 600' sleep\r")
        terminal.shows("asleep")
        terminal.type("\x03")
        terminal.shows("^C")
        terminal.type("echo code $?; python full_screen.py\r")
        terminal.shows("code 130")
        terminal.shows("40 by 120")
        terminal.type("q")
        terminal.shows("pressed q")
        terminal.type("exit 5\r")
        assert terminal.process.wait(120) == 5
        assert termios.tcgetattr(terminal.theirs) == terminal.modes


def test_a_failed_job_is_entered_mended_and_run_again_on_its_pod(cli, runpod):
    (cli.folder / "main.sh").write_text("exit 3")
    (cli.folder / "full_screen.py").write_text(FULL_SCREEN)
    run = cli.start(
        "run", cli.job(run="sh main.sh", files=["main.sh"], debug="20m"), "--out", "out", "--json"
    )
    run.says("`podlease rerun 1`")
    assert "`debug` keeps the pod until it has been idle for 20m00s, which costs up to $" in run.err
    assert "its pod waits for `podlease shell 1`" in cli("status", 1).out

    with (cli.folder / "full_screen.py").open() as script:
        cli.start("exec", 1, "--", "cat > full_screen.py", stdin=script).result()
    with idle_server(Settings(home=cli.home)) as server:
        direct, cli.env = cli.env, cli.env | {"PODLEASE_URL": server.url, "PODLEASE_TOKEN": TOKEN}
        use_the_shell(cli)
        cli("cp", "last:full_screen.py", "fetched")
        assert (cli.folder / "fetched").read_text() == FULL_SCREEN
        cli.env = direct

    never_closed = os.pipe()
    serve = "python -m http.server -b 127.0.0.1 0 > log 2>&1 & until grep -so 'port [0-9]*' log; do sleep 0.1; done"
    port = int(cli.start("exec", 1, "--", serve, stdin=never_closed[0]).result().out.split()[1])
    for end in never_closed:
        os.close(end)
    forward = cli.start("forward", 1, f"{port}:0")
    forward.says("Ctrl-C closes it")
    address = re.search(r"http://\S+", forward.err)[0]
    assert httpx.get(f"{address}/main.sh", trust_env=False, timeout=120).text == "exit 3"

    (cli.folder / "main.sh").write_text("echo mended | tee $PODLEASE_OUTPUT_DIR/a")
    assert "Sent main.sh. Attempt 2 starts." in cli("rerun", 1).err
    job = run.result().json
    assert (job["status"], len(job["pods"]), runpod.pods) == ("completed", 1, [])
    assert (cli.folder / "out/a").read_text() == "mended\n"
    assert "has ended" in forward.result().err
