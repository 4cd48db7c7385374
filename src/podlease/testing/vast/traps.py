"""What goes wrong on Vast.ai alone. `Faults` has what can go wrong with any provider."""

from dataclasses import dataclass, field

# The least seconds between two calls of one kind by one caller.
LEAST_GAPS = {"create": 4.5, "list": 1.0, "get": 2.0, "delete": 3.0, "action": 1.0}


@dataclass
class Traps:
    """The switches of a Vast.ai emulator. Every field may be changed at any moment."""

    # The account's key may search, and is refused everything else.
    two_factor: bool = False
    # The next so many creates answer 200 with `success: false` and nothing more, and rent all the same.
    false_failures: int = 0
    # The next so many creates find their GPUs taken a moment too late, and make an instance that never starts.
    stopped_creates: int = 0
    # An offer that costs more USD an hour than this is refused, as it is for a new account.
    spend_limit: float | None = None
    # The rows that searches may ask for between two midnights, UTC.
    daily_rows: int = 20_000
    page_size: int = 25
    # `{}` lifts the limits, and that of ten searches a minute too.
    least_gaps: dict[str, float] = field(default_factory=lambda: dict(LEAST_GAPS))
    # What each instance downloads and uploads once it runs, beside its image.
    download_gb: float = 0.0
    upload_gb: float = 0.0
