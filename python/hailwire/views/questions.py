"""A task's open prompts, as the questions that a person is asked."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from hailwire.sdk.mesh import Mesh
from hailwire.v1.approval_pb2 import ApprovalChoice
from hailwire.v1.journal_pb2 import PROMPT_KIND_APPROVAL, Prompt
from hailwire.views.arguments import Field, escape_confusables, fields_of, lines_of, wrapped
from hailwire.views.forgetting import fields_of_preview
from hailwire.views.journal import describe_parts
from hailwire.views.prompts import load_prompt_content

MAX_BATCH = 50


@dataclass
class Question:
    """One prompt, or a batch: the open approvals of one task for one tool."""

    prompts: list[Prompt]

    @property
    def first(self) -> Prompt:
        return self.prompts[0]

    @property
    def ids(self) -> list[str]:
        """A decision names these, so it cannot reach a prompt that has opened since."""
        return [each.id for each in self.prompts]

    @property
    def is_approval(self) -> bool:
        return self.first.kind == PROMPT_KIND_APPROVAL

    @property
    def is_batch(self) -> bool:
        return len(self.prompts) > 1

    @property
    def text(self) -> str:
        """What is asked, without the reason."""
        text = describe_parts(self.first.message.parts)
        text = text.removesuffix(self.first.approval.reason).strip()
        return escape_confusables(text) if self.is_approval else text

    @property
    def reasons(self) -> list[str]:
        reasons = dict.fromkeys(each.approval.reason for each in self.prompts)
        return [escape_confusables(each) for each in reasons if each]

    @property
    def choices(self) -> Sequence[ApprovalChoice]:
        """A choice makes the approval of each call that offers it, so its label names them all."""
        alike: dict[str, list[ApprovalChoice]] = {}
        for choice in (each for prompt in self.prompts for each in prompt.approval.choices):
            alike.setdefault(choice.id, []).append(choice)
        return [
            ApprovalChoice(
                id=name,
                label="; ".join(dict.fromkeys(each.label for each in choices)),
                risk=" ".join(dict.fromkeys(each.risk for each in choices)),
                approval=choices[0].approval if choices[1:] == choices[:-1] else None,
                is_for_task=choices[0].is_for_task,
            )
            for name, choices in alike.items()
        ]

    def call_lines(self, width: int, has_ids: bool = False) -> Iterator[str]:
        for number, prompt in enumerate(self.prompts, 1):
            if self.is_batch:
                yield f"Call {number} of {len(self.prompts)}" + f" (prompt {prompt.id})" * has_ids
            yield from lines_of(fields_in(prompt), width, "  ")

    def choice_lines(self, width: int) -> Iterator[str]:
        for choice in self.choices:
            yield from wrapped(
                f"{choice.id:<12}{escape_confusables(choice.label)}", width, "  ", " " * 14
            )
            yield from wrapped(f"Risk: {escape_confusables(choice.risk)}", width, " " * 14)


def fields_in(prompt: Prompt) -> tuple[Field, ...]:
    fields = fields_of(prompt.arguments_json, prompt.approval.item_texts)
    if not prompt.approval.HasField("preview"):
        return fields
    shown = (each for each in fields if each.label.lower() != "preview token")
    return *shown, *fields_of_preview(prompt.approval.preview)


def questions_of(prompts: Iterable[Prompt]) -> list[Question]:
    questions: list[Question] = []
    batches: dict[tuple[str, str], Question] = {}
    for prompt in prompts:
        key = prompt.task_id, prompt.subject
        batch = batches.get(key) if prompt.kind == PROMPT_KIND_APPROVAL else None
        if batch and len(batch.prompts) < MAX_BATCH:
            batch.prompts.append(prompt)
            continue
        questions.append(question := Question([prompt]))
        if question.is_approval:
            batches[key] = question
    return questions


async def open_question(mesh: Mesh, task_id: str, prompt_id: str) -> Question | None:
    """The question that this prompt is part of, with its content. None if it has closed."""
    task = await mesh.task(task_id).get()
    for question in questions_of(task.prompts):
        if prompt_id in question.ids:
            for prompt in question.prompts:
                await load_prompt_content(mesh, task.id, prompt)
            return question
    return None


async def open_questions(mesh: Mesh, task_id: str) -> dict[str, Question]:
    """All of a task's questions, with their content, by the id of each prompt."""
    task = await mesh.task(task_id).get()
    for prompt in task.prompts:
        await load_prompt_content(mesh, task.id, prompt)
    return {each: question for question in questions_of(task.prompts) for each in question.ids}
