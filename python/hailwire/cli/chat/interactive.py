"""A chat at a terminal."""

import asyncio
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hailwire import FailedPrecondition, InvalidArgument, PermissionDenied, Run
from hailwire.cli.chat.activity import calls_with_unknown_outcome
from hailwire.cli.chat.conversation import Conversation
from hailwire.cli.chat.inbox_feed import InboxFeed
from hailwire.cli.chat.keyboard import Interrupted, Keyboard
from hailwire.cli.chat.prompts import PromptHandler
from hailwire.cli.chat.screen import Screen
from hailwire.cli.chat.turn_display import follow
from hailwire.cli.common.output import escape_controls
from hailwire.cli.tasks import inbox
from hailwire.rpc.errors import Error
from hailwire.v1.conversation_pb2 import Turn
from hailwire.v1.feedback_pb2 import RecordFeedbackRequest
from hailwire.v1.message_pb2 import ROLE_USER

SHOWN_TURNS = 6
RECALLED_TURNS = 100
CANCEL_SECONDS = 5
# A message may begin with a path, such as /etc/hosts.
COMMAND = re.compile(r"/(\w+|\?)(?:\s+(.*))?", re.DOTALL)
HELP = """\
/new             Begin a new conversation.
/history         Show this one so far.
/attach FILE     Send a file with the next message.
/reply           Settle the approvals and questions that the inbox has shown.
/up [COMMENT]    Rate the last answer as good.
/down [COMMENT]  Rate it as bad.
/quit            Leave, as Ctrl-D does.

Ctrl-C cancels a turn. The arrow keys bring back earlier messages.
For a new line, press Alt-Enter or Ctrl-J, or end the line with \\.
"""


class Chat:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation, self._mesh = conversation, conversation.mesh
        self._screen, self._keyboard = Screen(), Keyboard()
        self._inbox_feed = InboxFeed(self._mesh, self._screen)
        self._last_task_id = ""

    async def run(self) -> None:
        self._screen.note(f"Talking to {self._conversation.agent}. /help lists the commands.\n")
        # Raw throughout, so that Ctrl-C is always a key, and typing never lands in an answer.
        with suppress(EOFError), self._keyboard.input.raw_mode():
            await self._restore_session()
            await self._input_loop()
        if self._last_task_id:
            conversation_id = shlex.quote(self._conversation.id)
            self._screen.note(f"To go on: hailwire chat --conversation {conversation_id}")

    async def _input_loop(self) -> None:
        watching = asyncio.create_task(self._inbox_feed.watch())
        try:
            while True:
                await self._show_inbox()
                with self._reporting_errors():
                    await self._handle_line(
                        await self._keyboard.message(unless=self._inbox_feed.arrived)
                    )
        finally:
            watching.cancel()
            await asyncio.wait([watching])

    async def _show_inbox(self) -> None:
        if self._inbox_feed.held:
            with self._reporting_errors():
                await self._keyboard.interruptible(self._inbox_feed.show())

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except Interrupted:
            self._screen.note("Ctrl-D or /quit leaves.")
        except Error as error:
            self._screen.print_error(str(error))

    async def _restore_session(self) -> None:
        try:
            turns = await self._conversation.turns(RECALLED_TURNS)
        except PermissionDenied as error:
            turns = []
            self._screen.note(f"Each message stands alone, with no history: {error}.\n")
        self._keyboard.recall(
            escape_controls(turn.content) for turn in turns if turn.role == ROLE_USER
        )
        self._last_task_id = turns[-1].provenance.task_id if turns else ""
        self._show(turns[-SHOWN_TURNS:])
        with self._reporting_errors():
            await self._inbox_feed.fetch()
        await self._show_inbox()
        for run in await self._conversation.unfinished():
            with self._reporting_errors():
                await self._follow(run)

    async def _handle_line(self, line: str) -> None:
        if not (command := COMMAND.fullmatch(line)):
            if line:
                self._screen.print()
                await self._follow(await self._conversation.send(line))
            return
        match command[1].lower(), command[2] or "":
            case "quit" | "exit", "":
                raise EOFError
            case "help" | "?", _:
                self._screen.print(HELP)
            case "new", "":
                earlier, self._last_task_id = self._conversation, ""
                self._conversation = Conversation(self._mesh, earlier.agent, earlier.tier)
                self._screen.note("This is a new conversation.")
            case "history", "":
                self._show(turns := await self._conversation.turns(RECALLED_TURNS))
                self._screen.note("That is the end." if turns else "Nothing has been said yet.")
            case "attach", name if name:
                await self._keyboard.interruptible(self._attach(name))
            case "reply", "":
                await self._keyboard.interruptible(self._reply())
            case "up" | "down" as thumb, comment:
                await self._rate(thumb == "up", comment)
            case _:
                raise InvalidArgument(f"cannot {line[:60]}; /help lists the commands")

    async def _follow(self, run: Run) -> None:
        self._last_task_id = run.id
        prompts = PromptHandler(self._mesh, run, self._screen, self._keyboard)
        try:
            await self._keyboard.interruptible(follow(run, self._screen, prompts))
        except Interrupted:
            try:
                await (mesh := self._mesh.with_timeout(CANCEL_SECONDS)).task(run.id).cancel()
                for line in await calls_with_unknown_outcome(mesh, run.id):
                    self._screen.print(line, "yellow")
                self._screen.note("Cancelled.\n")
            except Error as error:
                self._screen.print_error(f"Task {run.id} was not cancelled: {error}")

    async def _reply(self) -> None:
        shown = self._inbox_feed.prompts
        while shown:
            entry = shown[0]
            if entry.prompt_id in await inbox.questions_for(self._mesh, [entry]):
                self._screen.print(inbox.heading(entry), "yellow")
                run = self._mesh.task(entry.task_id)
                await PromptHandler(self._mesh, run, self._screen, self._keyboard).handle(
                    entry.prompt_id
                )
            del shown[0]
        self._screen.note("Nothing more waits for a reply.\n")

    async def _attach(self, name: str) -> None:
        # A terminal quotes or escapes the name of a file that is dropped on it.
        unquoted = os.path.expanduser(name.strip("'\"").replace("\\ ", " "))  # noqa: ASYNC240, PTH111
        file = await self._conversation.attach(Path(unquoted))
        self._screen.note(f"{file.name} ({file.size_bytes:,} bytes) goes with your next message.")

    async def _rate(self, is_positive: bool, comment: str) -> None:
        if not self._last_task_id:
            raise FailedPrecondition("there is no answer to rate yet")
        request = RecordFeedbackRequest(
            task_id=self._last_task_id, is_positive=is_positive, comment=comment
        )
        await self._mesh.send("FeedbackService/RecordFeedback", request)
        self._screen.note("Rated.")

    def _show(self, turns: Iterable[Turn]) -> None:
        for turn in turns:
            if turn.role == ROLE_USER:
                self._screen.print("> " + turn.content.replace("\n", "\n  ") + "\n", "bold")
            else:
                self._screen.markdown(turn.content)
