"""A turn's events as the text of one reply, which can grow but never shrink once it is sent."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from hailwire.gateways.a2a.callers import Caller
from hailwire.gateways.chat import events
from hailwire.gateways.chat.follow_turn import follow
from hailwire.gateways.chat.markdown import closing_of
from hailwire.gateways.openai import notices
from hailwire.gateways.openai.chats import MESSAGE_ID_PREFIX
from hailwire.gateways.openai.completions import Ending
from hailwire.gateways.openai.errors import ApiError
from hailwire.rpc.content import QUESTIONS, state_name, text_of
from hailwire.rpc.errors import Unavailable
from hailwire.v1.journal_pb2 import TASK_STATE_FAILED, Prompt
from hailwire.v1.task_pb2 import Task


@dataclass(frozen=True)
class Turn:
    """Which part of which task replies to a request."""

    task: Task
    answer_count: int = 0
    """The reply begins after this many of the chat's answers to the task's questions."""
    preface: str = ""


def question_text(prompt: Prompt) -> str:
    return text_of(prompt.message.parts) or "The agent is waiting for your answer."


def is_own_answer(said: events.UserMessage) -> bool:
    """Not one that was given elsewhere, such as in the console."""
    return said.is_answer and said.message.id.startswith(MESSAGE_ID_PREFIX)


class Draft:
    """The blocks that stand, and what the client has yet to get of them."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._pieces: list[tuple[str, str]] = []
        self._sent_count = 0
        self._sent: list[str] = []
        self._sent_block: str | None = None
        self._correction = ""

    @property
    def text(self) -> str:
        return "".join(text for _, text in self._pieces)

    def add(self, text: str, block_id: str = "") -> None:
        """Without an id, the text is a paragraph of its own."""
        self._pieces.append((block_id or f"paragraph {len(self._pieces)}", text))

    def take(self, event: events.Event) -> None:
        match event:
            case events.Text(block_id, text):
                self.add(text, block_id)
            case events.Attachment(block_id, part):
                self.add(notices.attachment(part, self._url), block_id)
            case events.Retraction(block_ids):
                sent = self._pieces[: self._sent_count]
                if any(block_id in block_ids for block_id, _ in sent):
                    # The notice must not land inside a code block that the text left open.
                    closing = closing_of("".join(self._sent))
                    self._correction = f"{closing}\n\n{notices.retracted(self._url)}"
                    self._sent_count, self._sent_block = 0, ""
                self._pieces = [each for each in self._pieces if each[0] not in block_ids]

    def flush(self) -> str:
        additions, self._correction = [self._correction], ""
        for block_id, text in self._pieces[self._sent_count :]:
            is_apart = self._sent_block not in (None, block_id) and not text.startswith("\n\n")
            additions.append("\n\n" * is_apart + text)
            self._sent_block = block_id
        self._sent_count = len(self._pieces)
        self._sent += additions
        return "".join(additions)


async def reply(caller: Caller, turn: Turn, is_streamed: bool) -> AsyncGenerator[str | Ending]:
    """Holds text back until the present is reached, so that old retractions leave no trace."""
    url = caller.console_url(turn.task.id)
    draft, answers_left, is_live = Draft(url), turn.answer_count, False
    question, announced, ending, is_erased = "", set[str](), None, False
    if turn.preface:
        draft.add(turn.preface)
    async with aclosing(follow(caller, turn.task)) as happenings:
        async for event in happenings:
            match event:
                case events.CaughtUp():
                    is_live = is_streamed
                case events.Erased():
                    is_erased = True
                case events.UserMessage() if answers_left:
                    answers_left -= is_own_answer(event)
                case events.End(error=error) if error:
                    raise _failure(event, url)
                case events.End(usage=usage):
                    if is_erased:
                        draft.add(notices.erased(url))
                    elif draft.text.endswith(notices.WAITING):
                        draft.add(notices.FINISHED)
                    output_count = usage.token_count - usage.input_token_count
                    ending = Ending("stop", usage.input_token_count, output_count)
                case events.Prompted(prompt) if prompt.kind in QUESTIONS:
                    question = question_text(prompt)
                case _ if answers_left:
                    pass
                case events.UserMessage() if is_own_answer(event):  # What follows is a later reply.
                    draft.add(question)
                    ending = Ending()
                case events.Waiting(task_id, prompted):
                    prompts = [each.prompt for each in prompted]
                    asked = [each for each in prompts if each.kind in QUESTIONS]
                    if new := [p for p in prompts if p not in asked and p.id not in announced]:
                        announced.update(each.id for each in new)
                        draft.add(notices.waiting(new, caller.console_url(task_id)))
                    if asked:
                        draft.add(question_text(asked[0]))
                    if asked or not is_streamed:
                        ending = Ending()
                case _:
                    draft.take(event)
            if (is_live or ending) and (text := draft.flush()):
                yield text
            if ending:
                yield ending
                return
    raise Unavailable("the reply was cut off; send the request again")


def _failure(end: events.End, url: str) -> ApiError:
    status = 500 if end.state == TASK_STATE_FAILED else 400
    return ApiError(status, f"task_{state_name(end.state)}", f"{end.error} (see {url})")
