"""Measures, cuts and compares text in any script. Sizes are UTF-8 bytes, which bound tokens."""

import re
from collections.abc import Sequence
from functools import lru_cache

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_TERM = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]|[\u0900-\u0dff])+)")
_SENTENCE_END = re.compile(r"[.!?…؟।][\"'”’)]*(?=\s)|[。！？][」』”]*")
_UNWANTED = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
# Below this a quoted text says too little to be worth showing.
_SHORTEST_QUOTE = 120


def size(text: str) -> int:
    return len(text.encode())


def clip(text: str, limit: int) -> str:
    """At most `limit` bytes, with an ellipsis where something was left out."""
    if size(text) <= limit:
        return text
    return text.encode()[: limit - 3].decode(errors="ignore").rstrip() + "…" if limit > 3 else ""


def quotes(texts: Sequence[str], max_bytes: int) -> list[str]:
    """As many of the first texts as are worth showing in `max_bytes` bytes."""
    if sum(map(size, texts)) <= max_bytes:
        return list(texts)
    texts = texts[: max(1, max_bytes // _SHORTEST_QUOTE)]
    return [clip(text, max_bytes // len(texts)) for text in texts]


def one_line(text: str) -> str:
    """The text on one line, without control characters."""
    return " ".join(_UNWANTED.sub(" ", text).split())


def whole_sentences(text: str) -> str | None:
    """The text up to the end of its last sentence, unless that would lose most of it."""
    ends = [match.end() for match in _SENTENCE_END.finditer(text + " ")]
    return text[: ends[-1]] if ends and ends[-1] >= len(text) / 4 else None


def terms(text: str) -> set[str]:
    """Words, cut to a rough stem. Scripts written without spaces give pairs of characters."""
    found: set[str] = set()
    for unspaced, word in _TERM.findall(text.casefold()):
        if word:
            found.add(word[:6])
        else:
            found.update(unspaced[start : start + 2] for start in range(max(1, len(unspaced) - 1)))
    return found


# Each post and persona is compared with many others.
_remembered_terms = lru_cache(maxsize=4096)(terms)


def alike(one: str, other: str) -> bool:
    """Whether two texts share nearly all of their terms."""
    ours, theirs = _remembered_terms(one), _remembered_terms(other)
    return one == other or len(ours & theirs) > 0.8 * len(ours | theirs)
