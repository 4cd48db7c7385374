"""Which locations may be read and written."""

from podlease.errors import InputError
from podlease.parsing.locations import Location, parse_prefixes
from podlease.settings import Settings

# podlease keeps jobs' files, uploads, the Batch API's files and the mirror under these prefixes of its bucket.
_OWN_PREFIXES = ("jobs", "uploads", "files", "models/hf-cache")


def check_access(location: Location, settings: Settings, *, on_server: bool, writing: bool) -> None:
    """Raise `InputError` unless the location may be used. Nothing is asked of it to find that out.

    A server has keys that its users don't, so it goes only where its operator allows.
    """
    if location.scheme == "job":
        return
    if on_server and not any(
        each.holds(location) for each in parse_prefixes(settings.allowed_prefixes or "")
    ):
        raise InputError(
            f"This server may not {'write to' if writing else 'read'} {location}. "
            "Its operator lists the prefixes that it may use in PODLEASE_ALLOWED_PREFIXES."
        )
    in_a_bucket = location.scheme == "s3"
    if in_a_bucket and settings.minio_bucket is None:
        raise InputError(
            f"{location} needs the keys of its service. Set MINIO_ENDPOINT, MINIO_ACCESS_KEY, "
            "MINIO_SECRET_KEY and MINIO_BUCKET."
        )
    # Some services take a bucket's name in any case.
    if in_a_bucket and (on_server or writing) and location.root.lower() == str(settings.minio_bucket).lower():
        for own in (Location("s3", location.root, prefix) for prefix in _OWN_PREFIXES):
            if own.holds(location) or location.holds(own):
                fix = "Name another folder." if writing else "For a job's artifact, write job:ID/path."
                raise InputError(f"{location} overlaps {own}/, where podlease keeps its own files. {fix}")
