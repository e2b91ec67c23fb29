"""The inbox, in a chat. Entries are held until the screen is free for them."""

import asyncio
from contextlib import suppress

from hailwire import Mesh, Unavailable
from hailwire.cli.chat.screen import Screen
from hailwire.cli.tasks import inbox
from hailwire.rpc.concurrency.backoff import backoff_seconds
from hailwire.rpc.errors import Error
from hailwire.v1.inbox_pb2 import InboxEntry, WatchInboxRequest
from hailwire.v1.inbox_pb2_grpc import InboxServiceStub
from hailwire.views.questions import Question


class InboxFeed:
    def __init__(self, mesh: Mesh, screen: Screen) -> None:
        self._mesh, self._screen = mesh, screen
        self.held: list[InboxEntry] = []
        self._seen: set[tuple[str, int]] = set()
        self._shown_ids: set[str] = set()
        self.arrived = asyncio.Event()
        self.prompts: list[InboxEntry] = []
        """The prompts that have been shown, for /reply."""

    async def fetch(self) -> None:
        for entry in await inbox.list_inbox(self._mesh):
            self._hold(entry)

    async def watch(self) -> None:
        """Carries on through restarts. Any other fault shows at the next message."""
        stub, pauses = InboxServiceStub(self._mesh.channel), backoff_seconds()
        with suppress(Error):
            while True:
                with suppress(Unavailable):
                    async for response in stub.WatchInbox(WatchInboxRequest(follows=True)):
                        self._hold(response.entry)
                await asyncio.sleep(next(pauses))

    async def show(self) -> None:
        """Shows the held entries. A result is dismissed only once it is on the screen."""
        try:
            while entries := list(self.held):
                questions = await inbox.questions_for(self._mesh, entries)
                for entry in entries:
                    await self._show(self.held.pop(0), questions.get(entry.prompt_id))
        finally:
            self.arrived.clear()

    async def _show(self, entry: InboxEntry, question: Question | None) -> None:
        if entry.prompt_id and not question:  # It was answered while it was held.
            return
        if entry.prompt_id not in self._shown_ids:
            self._screen.print(inbox.heading(entry), "yellow")
            self._screen.print(inbox.body(entry, question))
            if question:
                self._shown_ids.update(question.ids)
                self._screen.note("Or type /reply.")
            self._screen.print()
        if question:  # Its entry leaves the inbox when it is answered.
            self.prompts.append(entry)
        else:
            await inbox.dismiss(self._mesh, entry)

    def _hold(self, entry: InboxEntry) -> None:
        if (key := (entry.task_id, entry.sequence)) not in self._seen:  # A new stream resends.
            self._seen.add(key)
            self.held.append(entry)
            self.arrived.set()
