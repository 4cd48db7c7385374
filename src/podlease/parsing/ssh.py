"""Reads the names of SSH hosts, so strictly that none can be taken for an option or for shell text."""

import re
import shlex
from dataclasses import dataclass

_HOST = re.compile(
    r"(?P<user>\w[\w.@-]*@)?(?:(?P<name>\w[\w.-]*)|\[(?P<address>[0-9A-Fa-f:.]+)\])(?::(?P<port>\d{1,5}))?",
    re.ASCII,
)


@dataclass(frozen=True)
class SshHost:
    """A host as the user wrote it, and the parts of that which `ssh` takes."""

    name: str
    # This is `host` or `user@host`.
    destination: str
    port: int | None

    @property
    def is_loopback(self) -> bool:
        return re.fullmatch(r"localhost|127\.[\d.]+|::1", self.destination.rpartition("@")[2]) is not None


def parse_host(written: str) -> SshHost:
    found = _HOST.fullmatch(written)
    if found is None or len(written) > 255 or not 0 < int(found["port"] or 22) < 2**16:
        raise ValueError(
            f"{written!r} is no host. Write an alias from your SSH config, or user@host:port, with commas "
            "between hosts. Options for `ssh` belong in PODLEASE_SSH_COMMAND"
        )
    destination = (found["user"] or "") + (found["name"] or found["address"])
    return SshHost(written, destination, int(found["port"]) if found["port"] else None)


def parse_hosts(written: str) -> list[SshHost]:
    """The hosts of a list with commas, in its order, each once."""
    names = dict.fromkeys(name.strip() for name in written.split(","))
    return [parse_host(name) for name in names if name]


def parse_command(written: str) -> list[str]:
    """The words of a command, split as a shell would split them."""
    try:
        words = shlex.split(written)
    except ValueError:
        raise ValueError("has a quote that is not closed") from None
    if not words or not words[0] or words[0].startswith("-"):
        raise ValueError("expected a program and then its options, such as: ssh -F my_config")
    return words
