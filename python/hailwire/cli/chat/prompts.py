"""Puts a turn's approvals, questions and unknown outcomes to the person."""

import asyncio
import json
from contextlib import suppress
from typing import Any

from hailwire import FailedPrecondition, InvalidArgument, Mesh, NotFound, PermissionDenied, Run
from hailwire.cli import approvals
from hailwire.cli.chat.keyboard import Keyboard
from hailwire.cli.chat.screen import Screen
from hailwire.cli.task_replies import reply_command
from hailwire.rpc.backoff import backoff_seconds
from hailwire.rpc.errors import Unavailable
from hailwire.rpc.json_text import load_json
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import Prompt
from hailwire.views.journal import describe_parts, visible
from hailwire.views.prompts import RETRY_RISK, fill_in, laid_out

ONLY_PINNED = (
    "This turn has read what an outsider may have written. "
    "In such turns, only an approval that pins arguments counts."
)


class Prompts:
    def __init__(self, mesh: Mesh, run: Run, screen: Screen, keyboard: Keyboard) -> None:
        self._mesh, self._run, self._screen, self._keyboard = mesh, run, screen, keyboard

    async def settle(self, prompt_id: str) -> None:
        """Returns once it is closed, here or elsewhere, or if this key may not close it."""
        pauses = backoff_seconds()
        while True:
            try:
                task = await self._run.get()
                if not (prompt := next((e for e in task.prompts if e.id == prompt_id), None)):
                    return
                await fill_in(self._mesh, task.id, prompt)
                await self._put(prompt)
                return
            except Unavailable:
                await asyncio.sleep(next(pauses))
            except (FailedPrecondition, InvalidArgument) as error:
                self._screen.fault(str(error))

    async def _put(self, prompt: Prompt) -> None:
        self._screen.print(f"\n{describe_parts(prompt.message.parts)}", "yellow")
        if prompt.arguments_json:
            self._screen.print(laid_out(prompt.arguments_json))
        try:
            match prompt.kind:
                case kinds.PROMPT_KIND_APPROVAL:
                    await self._approve(prompt)
                case kinds.PROMPT_KIND_UNKNOWN_OUTCOME:
                    await self._resolve(prompt)
                case kinds.PROMPT_KIND_CHANGED_CODE:
                    await self._choose("retry")
                    await self._run.resolve(prompt.id, "retry")
                case _:
                    await self._run.answer(await self._keyboard.reply("Answer:"), prompt.id)
        except PermissionDenied as error:
            self._screen.fault(f"{error}. Waiting for `{reply_command(self._run.id, prompt)}`.")

    async def _approve(self, prompt: Prompt) -> None:
        # A standing approval can cover only the calls that the server makes.
        choices = ("yes", "no", "always") if prompt.step.startswith("call:") else ("yes", "no")
        while (choice := await self._choose(*choices)) == "always":
            if await self._approve_always(prompt):
                break
        if choice == "no":
            await self._run.deny(prompt.id, await self._keyboard.reply("Why not? (optional)"))
        else:
            await self._run.approve(prompt.id)

    async def _approve_always(self, prompt: Prompt) -> bool:
        given = json.loads(prompt.arguments_json or "{}")
        with suppress(NotFound):  # The key may have no grant for a child's agent.
            if (await self._mesh.task(prompt.task_id).get()).is_untrusted:
                self._screen.print(ONLY_PINNED, "yellow")
        if (pins := await self._choose_pins(given) if given else {}) is None:
            return False
        free = [name for name in given if pins and name not in pins]
        approval = await approvals.create(self._mesh, approvals.drafted(prompt.subject, pins, free))
        self._screen.note(approvals.describe(approval))
        return True

    async def _choose_pins(self, given: dict[str, Any]) -> dict[str, Any] | None:
        self._screen.print(f"Which must stay just as they are now: {visible(', '.join(given))}?")
        while answer := await self._keyboard.reply("Pin (names, all or none; Enter goes back):"):
            names = answer.replace(",", " ").split()
            if names and given.keys() >= set(names):
                return {name: given[name] for name in names}
            if answer in ("all", "none"):
                return given if answer == "all" else {}
            self._screen.fault("This call has no such argument.")
        return None

    async def _resolve(self, prompt: Prompt) -> None:
        self._screen.print(RETRY_RISK)
        how: Any = await self._choose("retry", "done", "fail")
        result = how == "done" and await self._keyboard.reply("Its result, as JSON (optional):")
        value = load_json(result or "null", "the result")
        if warning := await self._run.resolve(prompt.id, how, value):
            self._screen.print(warning, "yellow")

    async def _choose(self, *choices: str) -> str:
        """There is no default, so a stray Enter decides nothing."""
        question = ", ".join(f"[{each[0]}]{each[1:]}" for each in choices) + "?"
        meanings = {word: each for each in choices for word in (each, each[0])}
        while (answer := (await self._keyboard.reply(question)).lower()) not in meanings:
            pass
        return meanings[answer]
