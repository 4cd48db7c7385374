"""Where the account's key comes from: VAST_API_KEY, or else the file in which Vast's own client has saved it."""

import contextlib
import os

from podlease.errors import InputError
from podlease.parsing.encoding import read_text
from podlease.providers.base import ProviderSettings
from podlease.settings import Settings

REAL_API = "https://console.vast.ai"
_KEY_FILES = ("~/.config/vastai/vast_api_key", "~/.vast_api_key")


class VastSettings(ProviderSettings):
    """Vast's variables. A saved key is for Vast itself, so it never goes to another VAST_URL."""

    def read_key(self, settings: Settings) -> str | None:
        return super().read_key(settings) or (_saved_key() if settings.vast_url == REAL_API else None)


def _saved_key() -> str | None:
    for path in _KEY_FILES:
        with contextlib.suppress(InputError):
            # Path's own method raises where the user has no home.
            if key := read_text(os.path.expanduser(path), limit=4096).strip():  # noqa: PTH111
                return key
    return None
