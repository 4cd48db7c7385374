"""A command of podlease in a real terminal."""

import fcntl
import os
import select
import struct
import subprocess
import sys
import termios

from support.cli import until

IN_A_TERMINAL = (
    "import os, sys; os.login_tty(os.dup(0)); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
)


class Terminal:
    """A real terminal, in which a command of podlease runs."""

    def __init__(self, cli, *words):
        self.ours, self.theirs = os.openpty()
        self.resize(31, 97)
        self.modes, self.screen = termios.tcgetattr(self.theirs), b""
        command = [sys.executable, "-c", IN_A_TERMINAL, "-m", "podlease", *words]
        env = {**os.environ, **cli.env, "TERM": "a-terminal-that-the-pod-lacks"}
        self.process = subprocess.Popen(command, stdin=self.theirs, cwd=cli.folder, env=env)

    def resize(self, rows, columns):
        fcntl.ioctl(self.ours, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self.ours, keys.encode())

    def shows(self, text):
        def shown():
            ended = self.process.poll() is not None
            while select.select([self.ours], [], [], 0)[0]:
                self.screen += os.read(self.ours, 65536)
            assert text.encode() in self.screen or not ended, self.screen
            return text.encode() in self.screen

        until(shown, what=text)
        self.screen = self.screen.partition(text.encode())[2]

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.ours)
        os.close(self.theirs)
