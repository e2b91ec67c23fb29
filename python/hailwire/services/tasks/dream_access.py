"""Who may see what a dream has read, which its steps and its result quote."""

from hailwire.rpc.call import Call
from hailwire.services.items.access import reads_kind
from hailwire.services.items.dream_copies import DREAM_HANDLER
from hailwire.services.items.kinds import FEEDBACK, MEMORY, SKILL, TRIPLE, TURN
from hailwire.v1.task_pb2 import Task


def hides_results(task: Task, call: Call) -> bool:
    """A dream reads with its own key's grants. Another key must be able to read all it might."""
    if task.handler != DREAM_HANDLER or not task.is_model_driven:
        return False
    if task.caller_id == call.identity.key_id and not task.forked_from_id:
        return False
    reads_all = all(reads_kind(call, kind) for kind in (MEMORY, TURN, TRIPLE, SKILL, FEEDBACK))
    return not (reads_all and "oversee:*" in call.identity.grants)
