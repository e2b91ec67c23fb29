"""Topic patterns. No broker sees them, so they mean the same everywhere."""


def matches(pattern: str, topic: str) -> bool:
    """`*` stands for one word and `#` for any number. Many `#` cost no backtracking."""
    words = topic.split(".")
    reached = {0}
    for part in pattern.split("."):
        if part == "#":
            reached = set(range(min(reached), len(words) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(words) and part in ("*", words[at])}
        if not reached:
            return False
    return len(words) in reached
