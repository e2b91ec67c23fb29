"""What toolkits must find again on whichever server runs them next."""

import asyncio
from collections.abc import AsyncIterator

from sqlalchemy import delete

from hailwire.rpc.call import IN_PROCESS, Call
from hailwire.rpc.errors import PermissionDenied
from hailwire.services.toolkit_records import KeysRecords, toolkit_records
from hailwire.store.store import Store
from hailwire.v1 import toolkit_state_pb2 as pb

POLL_SECONDS = 0.5


class ToolkitStateService:
    def __init__(self, store: Store, data_key: bytes) -> None:
        self._store = store
        self._data_key = data_key

    async def list_records(
        self, request: pb.ListRecordsRequest, call: Call
    ) -> pb.ListRecordsResponse:
        return await self._store.read(self._records(request.toolkit, call).list, request)

    async def set_record(self, request: pb.SetRecordRequest, call: Call) -> pb.SetRecordResponse:
        records = self._records(request.toolkit, call)
        if request.record.name.lower().startswith("config/"):
            raise PermissionDenied("only the command line in a server's folder writes config/")
        if request.record.space:
            call.identity.choose_space(request.record.space)
        return await self._store.write(records.set, request)

    async def watch_records(
        self, request: pb.WatchRecordsRequest, call: Call
    ) -> AsyncIterator[pb.WatchRecordsResponse]:
        """Asks the database, which other servers and the command line write to as well."""
        records, seen = self._records(request.toolkit, call), object()
        while True:
            if (stamp := await self._store.read(records.stamp, request.toolkit)) != seen:
                seen = stamp
                yield pb.WatchRecordsResponse()
            await asyncio.sleep(POLL_SECONDS)

    async def erase_space(self, space: str) -> None:
        removal = delete(toolkit_records).filter_by(space=space)
        await self._store.write(lambda connection: connection.execute(removal).close())

    def _records(self, toolkit: str, call: Call) -> KeysRecords:
        identity = call.identity
        if identity.task or identity.acting_agent or call.acting_for:
            raise PermissionDenied("a toolkit's state is only for its own key, and not for a task")
        identity.require(f"agent:{toolkit}")
        return KeysRecords(self._data_key, identity.key_id, call.transport == IN_PROCESS)
