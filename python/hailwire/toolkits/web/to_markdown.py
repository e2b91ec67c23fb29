"""A program: reads a line with a URL and then its HTML, and prints the main content as Markdown."""

import sys
from contextlib import suppress

MEMORY_BYTES = 2**30
MAX_CHARACTERS = 5_000_000


def main(charset: str, seconds: str) -> None:
    with suppress(ImportError, OSError, ValueError):  # Windows has no limits, and macOS few.
        import resource

        # The first ends it even if the server has died.
        resource.setrlimit(resource.RLIMIT_CPU, (int(float(seconds)) + 1,) * 2)
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES,) * 2)
    import trafilatura
    from trafilatura.utils import detect_encoding

    url, page = sys.stdin.buffer.readline().decode().strip(), sys.stdin.buffer.read()
    # As text, since trafilatura would unpack bytes that look compressed.
    html = page.decode(charset or next(iter(detect_encoding(page)), "utf-8"), "replace")
    if (tree := trafilatura.load_html(html)) is None:
        tree = trafilatura.load_html(f"<html><body>{html}</body></html>")
    if tree is None:
        return
    title = " ".join((tree.findtext(".//title") or "").split())
    tree.make_links_absolute(url, handle_failures="discard")
    text = trafilatura.extract(tree, url=url, output_format="markdown", include_links=True) or ""
    if text and title and not text.startswith("# "):
        text = f"# {title}\n\n{text}"
    sys.stdout.buffer.write(text[:MAX_CHARACTERS].encode(errors="replace"))


if __name__ == "__main__":
    main(*sys.argv[1:])
