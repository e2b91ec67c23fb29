import asyncio


class Bell:
    """Wakes all who listen. Take `next` before looking for news, so that none falls between."""

    def __init__(self) -> None:
        self.next = asyncio.Event()

    def ring(self) -> None:
        self.next.set()
        self.next = asyncio.Event()
