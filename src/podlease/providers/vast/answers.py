"""What Vast's API answers. The status alone proves nothing: a 200 can be a refusal, and a 404 a wrong key."""

import re
from dataclasses import dataclass, field
from typing import Any

import httpx

from podlease.shared.redaction import Mask


@dataclass(frozen=True)
class Answer:
    """One answer of the API. The body can hold a pod's own key, so it is never shown whole."""

    status: int
    body: dict[str, Any] = field(repr=False)
    headers: httpx.Headers = field(repr=False)
    # Vast's own words for what went wrong, on one line.
    problem: str

    @classmethod
    def of(cls, response: httpx.Response, key: str) -> "Answer":
        try:
            body = response.json()
        except ValueError:
            body = {"msg": "" if response.text.lstrip().startswith("<") else response.text}
        body = body if isinstance(body, dict) else {}
        words = ": ".join(str(body[name]) for name in ("error", "msg", "detail") if body.get(name))
        return cls(response.status_code, body, response.headers, printable(Mask([key])(words)).rstrip("."))

    @property
    def succeeded(self) -> bool:
        return self.status == 200 and self.body.get("success") is not False

    @property
    def key_problem(self) -> str | None:
        """What to tell the user if Vast refused the account's key."""
        if self.says("Two Factor Authentication"):
            return (
                f"{self}. The account's two-factor login locks this key out. Run `vastai tfa login`, and set "
                "VAST_API_KEY to the key that it saves in ~/.config/vastai/vast_tfa_key."
            )
        # A 403 that is not the API's own comes from a gateway on the way, and says nothing of the key.
        is_the_apis = "json" in self.headers.get("Content-Type", "")
        if self.status == 401 or self.says("auth_error") or (self.status == 403 and is_the_apis):
            return (
                f"{self}. Check VAST_API_KEY: it is mistyped or revoked, or lacks one of the permissions "
                "misc, instance_read and instance_write."
            )
        return None

    @property
    def retry_after(self) -> float | None:
        """The seconds for which Vast asks to be left alone, if it says."""
        asked = str(self.body.get("retry_after") or self.headers.get("Retry-After", "")).strip()
        return float(asked) if re.fullmatch(r"[0-9]{1,5}(\.[0-9]+)?", asked) else None

    def says(self, *codes: str) -> bool:
        """Whether the answer has one of Vast's error codes, which come in `error` or only in `msg`."""
        return any(code in self.problem for code in codes)

    def __str__(self) -> str:
        return f"Vast.ai answered {self.status}: {self.problem or 'no reason given'}"


def printable(text: str) -> str:
    """Text from Vast or from a host, as one short line."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()[:500]
