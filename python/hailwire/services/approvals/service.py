from hailwire.rpc.call import Call
from hailwire.rpc.errors import InvalidArgument, NotFound, PermissionDenied
from hailwire.rpc.ids import new_id
from hailwire.rpc.json_text import load_json
from hailwire.rpc.paging import fill_page, page_position, page_token
from hailwire.services.approvals import records
from hailwire.store.store import Store
from hailwire.v1 import approval_pb2 as pb


class ApprovalService:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def create_approval(
        self, request: pb.CreateApprovalRequest, call: Call
    ) -> pb.CreateApprovalResponse:
        response = pb.CreateApprovalResponse(approval=request.approval)
        approval = response.approval
        if not _may_decide(approval, call):
            raise PermissionDenied(
                f"this needs a person's key with the grant 'approve:{approval.tool}'"
            )
        check_pins(approval)
        approval.id, approval.creator = new_id(), call.caller
        approval.create_time.GetCurrentTime()
        await self._store.write(records.add, call.space, call.identity.key_id, approval)
        return response

    async def list_approvals(
        self, request: pb.ListApprovalsRequest, call: Call
    ) -> pb.ListApprovalsResponse:
        after, found = page_position(request.page_token, ""), await self._within_reach(call)
        page, more = fill_page((each for each in found if each.id > after), request.page_size)
        token = page_token(page[-1].id) if more else ""
        return pb.ListApprovalsResponse(approvals=page, next_page_token=token)

    async def revoke_approval(
        self, request: pb.RevokeApprovalRequest, call: Call
    ) -> pb.RevokeApprovalResponse:
        if not await self._within_reach(call, id=request.id):
            raise NotFound(f"this space has no standing approval {request.id!r}")
        await self._store.write(records.remove, call.space, request.id)
        return pb.RevokeApprovalResponse()

    async def _within_reach(self, call: Call, **columns: str) -> list[pb.StandingApproval]:
        found = await self._store.read(records.matching, {"space": call.space, **columns})
        return [approval for _, approval in found if _may_decide(approval, call)]


def check_pins(approval: pb.StandingApproval) -> None:
    if not isinstance(load_json(approval.pinned_json or "{}", "pinned_json"), dict):
        raise InvalidArgument.for_fields("bad approval", [("pinned_json", "must be a JSON object")])


def _may_decide(approval: pb.StandingApproval, call: Call) -> bool:
    """No agent's key has such a grant, nor any authority that is lent to one."""
    return f"approve:{approval.tool}" in call.identity.grants
