import mimetypes

SAMPLE_BYTES = 8192


def media_type_of(name: str, start: bytes) -> str:
    """A model is only shown text that is labelled so, and names such as a.toml do not tell."""
    guessed = mimetypes.guess_type(name)[0] or ""
    if guessed.startswith(("text/", "image/")) or guessed.endswith(("json", "pdf")):
        return guessed
    return guessed if b"\0" in start[:SAMPLE_BYTES] else "text/plain"
