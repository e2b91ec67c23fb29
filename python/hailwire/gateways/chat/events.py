"""What happens in a turn of a chat. Ids come from the journal, so every server gives the same."""

from dataclasses import dataclass

from hailwire.v1.journal_pb2 import Prompt, TaskState
from hailwire.v1.message_pb2 import Message, Part


@dataclass(frozen=True, slots=True)
class UserMessage:
    """The user's message, or an answer to a question."""

    id: str
    message: Message
    is_answer: bool


@dataclass(frozen=True, slots=True)
class Text:
    """More of a block: a stretch of one step's output, with no call or prompt inside it."""

    block_id: str
    text: str


@dataclass(frozen=True, slots=True)
class Attachment:
    """A file or a link in the agent's output. It can be retracted like a block of text."""

    block_id: str
    part: Part


@dataclass(frozen=True, slots=True)
class Retraction:
    """These blocks no longer count, because their step runs again or they were replaced."""

    block_ids: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call of a tool or of another agent. It comes again if its arguments are rewritten."""

    id: str
    name: str
    arguments_json: str


@dataclass(frozen=True, slots=True)
class ToolResult:
    call_id: str
    text: str
    """JSON, or another agent's reply."""
    error: str | None


@dataclass(frozen=True, slots=True)
class Prompted:
    """A prompt has opened. In a replay it may have closed since."""

    prompt: Prompt
    call_id: str
    """Of the tool call that it is about, if this turn made that call itself."""


@dataclass(frozen=True, slots=True)
class Erased:
    """Something that was said here has been forgotten."""


@dataclass(frozen=True, slots=True)
class CaughtUp:
    """All that had happened when the following began has been given. It comes once."""


@dataclass(frozen=True, slots=True)
class Waiting:
    """The turn needs a person now. A reader that goes on gets what follows their reply."""

    task_id: str
    """The task that shows the prompts. After a restart it is not the first."""
    prompts: tuple[Prompted, ...]


@dataclass(slots=True)
class Usage:
    token_count: int = 0
    input_token_count: int = 0
    """The part that is known to be input. A handler that charges tokens gives only a total."""


@dataclass(frozen=True, slots=True)
class End:
    state: TaskState.ValueType
    error: str
    """Why the turn did not complete. Empty if it did."""
    usage: Usage


Event = (
    UserMessage | Text | Attachment | Retraction | ToolCall | ToolResult | Prompted
    | Erased | CaughtUp | Waiting | End
)  # fmt: skip
