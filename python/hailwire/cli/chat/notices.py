"""Messages that other agents have left for the person."""

from contextlib import suppress

from hailwire import Mesh, NotFound, PermissionDenied
from hailwire.cli.chat.screen import Screen
from hailwire.cli.output import local_time, one_line
from hailwire.rpc.paging import every_item
from hailwire.v1.working_memory_pb2 import DeleteEntryRequest, GetEntryRequest, ListEntriesRequest
from hailwire.v1.working_memory_pb2_grpc import WorkingMemoryServiceStub

INBOX = "inbox"


async def show_notices(mesh: Mesh, screen: Screen) -> None:
    """Each is deleted once it has been shown."""
    memory = WorkingMemoryServiceStub(mesh.channel)
    with suppress(PermissionDenied, NotFound):  # The latter if another chat is showing them.
        found = await every_item(memory.ListEntries, ListEntriesRequest(namespace=INBOX), "entries")
        for listed in sorted(found, key=lambda entry: entry.create_time.ToNanoseconds()):
            entry = (await memory.GetEntry(GetEntryRequest(namespace=INBOX, key=listed.key))).entry
            sender = one_line(", ".join(entry.tags)) or "someone"
            screen.print(f"Notice from {sender}, {local_time(entry.create_time)}", "yellow")
            # Marked, so that it cannot pass for the chat's own words.
            screen.print("│ " + entry.value.replace("\n", "\n│ ") + "\n")
            await memory.DeleteEntry(DeleteEntryRequest(namespace=INBOX, key=entry.key))
