"""What the chat shows of a turn and of a conversation, and where a message goes."""

import asyncio
import html
import json
import re

import pytest
from playwright.async_api import expect
from starlette.responses import StreamingResponse

import hailwire as hw
from hailwire.v1.message_pb2 import ROLE_AGENT, ROLE_USER, Part
from hailwire.views.attachments import files_in
from hailwire.views.chat_calls import brief
from tests.assistant.test_attachments import pdf
from tests.console.test_browser import button, say
from tests.support.calls import ask
from tests.support.chats import chat
from tests.support.journals import prompt_of
from tests.support.programs import until
from tests.support.scripted_model import call, chunk

DATA = bytes(range(256))


@pytest.fixture
def house():
    orders = hw.Agent("orders", "Takes payments.")
    orders.paid, orders.has_begun = [], asyncio.Event()

    @orders.task
    async def order(task):
        orders.paid.append(task.text)
        return "Paid."

    @orders.task
    async def colour(task):
        return f"Painted {(await task.ask('Which colour?')).text}."

    @orders.task
    async def give(task):
        raw = Part(raw=DATA, filename="a.bin")
        match task.text:
            case "emitted":
                return await task.emit(raw)
            case "reply":
                return task.reply(["Here.", raw])
            case "part":
                return [raw]
            case "bytes":
                return DATA
            case "digest":
                return DATA[:32].hex().upper()
            case "stored":
                return {"report": await task.mesh.upload(DATA, name="a.bin")}
            case "child":
                await task.delegate("orders.give", "reply")
                return None
        return await task.emit([Part(url=each) for each in task.text.split()])

    @orders.task
    async def report(task):
        for note in ("Counting", "Checking"):
            await task.progress(note)
        for letter in "ab":
            await task.emit(f"{letter * int(task.text)} end of {letter}\n\n")
        return task.reply("All is well.")

    @orders.task
    async def relay(task):
        return await task.delegate("orders.buy")

    @orders.task
    async def buy(task):
        return await task.call("orders.refund", amount=5)

    @orders.tool(needs_approval=True)
    async def refund(amount: int) -> str:
        return "refunded"

    @orders.tool(effect=hw.Effect.READ_ONLY, open_world=False)
    async def export(call: hw.ToolCall) -> dict[str, str]:
        return {"file_id": (await call.mesh.upload(DATA, name="a.bin")).id}

    @orders.tool
    async def ship() -> None:
        orders.has_begun.set()
        await asyncio.Event().wait()

    return orders


async def chat_page(visitor, conversation="c"):
    page = await visitor.get("chat", params={"conversation": conversation})
    assert page.status_code == 200
    return page.text


def links(page, style):
    found = re.findall(rf'<a class="{style}" href="(?:/console/)?(.*?)".*?>(.*?)</a>', page)
    return [(html.unescape(address), label) for address, label in found]


def recent(page):
    return re.findall(r'href="/console/chat\?conversation=[^&"]*"[^>]*>(.*?)</a>', page)


def standings(page):
    return re.findall(r'<span class="standing.*?">(.*?)</span>', page)


async def finish(mesh, agent, text, conversation="c"):
    return await (await mesh.start(agent, text, conversation=conversation)).result()


@pytest.mark.parametrize("way", ["emitted", "reply", "part", "bytes", "stored", "child", "tool"])
async def test_a_file_can_be_downloaded_however_it_was_given(mesh, model, visitor, way):
    model.will(call("orders__export"), "Exported.")
    await finish(mesh, "assistant" if way == "tool" else "orders.give", way)

    [(address, _)] = links(await chat_page(visitor), "file")

    saved = await visitor.get(address)
    assert (saved.content, saved.headers["content-type"]) == (DATA, "application/octet-stream")
    assert saved.headers["content-disposition"].startswith("attachment;")


async def test_a_digest_is_not_taken_for_bytes(mesh, visitor):
    await finish(mesh, "orders.give", "digest")

    assert not links(await chat_page(visitor), "file")


async def test_bytes_need_the_grant_for_their_task_and_go_when_erased(
    hailwire, mesh, visitor, stranger
):
    result = await finish(mesh, "orders.give", "emitted")
    [(address, _)] = links(await chat_page(visitor), "file")
    other = await stranger().sign_in(await hailwire.new_key(["task:assistant"]))

    assert (await other.get(address)).status_code in (403, 404)
    await ask(mesh, "TaskService/ErasePayloads", id=result.task.id)
    assert (await visitor.get(address)).status_code == 404


async def test_a_url_is_a_link_only_to_the_web(mesh, visitor):
    await finish(mesh, "orders.give", "https://a.test/b.pdf javascript:bad() http://[")

    page = await chat_page(visitor)

    [(address, label)] = links(page, "file")
    assert (address, "at a.test" in label) == ("https://a.test/b.pdf", True)
    assert page.count("not a web address") == 2


@pytest.mark.parametrize(
    "value",
    ["Done", "f" * 64, "a=", {"file_id": "../x"}, {"filename": "a", "url": "https://a.test"}],
)
def test_an_ordinary_result_is_no_file(value):
    assert files_in(json.dumps(value)) == []


@pytest.mark.parametrize("size", [1, pytest.param(2_200_000, marks=pytest.mark.slow)])
async def test_notes_all_output_and_a_reply_are_shown(mesh, visitor, size):
    await finish(mesh, "orders.report", str(size))

    page = await chat_page(visitor)

    for words in ("Counting", "Checking", "end of a", "end of b", "All is well."):
        assert words in page


@pytest.mark.slow
@pytest.mark.parametrize("notice", ["saw only part of it", "saw only its beginning"])
async def test_the_person_is_told_if_the_model_saw_part_of_a_file(mesh, model, visitor, notice):
    data = b"word " * 200_000 if "part" in notice else pdf(*["Word"] * 301)

    await chat(mesh, ["Read it", await mesh.upload(data, name="long")])

    assert notice in await chat_page(visitor)


async def test_a_call_has_its_true_status(mesh, model, visitor, house):
    model.will(call("orders__refund", amount=5), call("orders__ship"))
    run = await mesh.start("assistant", "Go", conversation="c")
    prompt = await prompt_of(run)
    assert standings(await chat_page(visitor)) == ["waiting for approval"]

    await run.deny(prompt.id, "too much")
    await run.approve((await prompt_of(run)).id)
    await house.has_begun.wait()
    denied = "denied by owner: too much"
    assert standings(await chat_page(visitor)) == [denied, "running; approved by owner"]

    await run.cancel()
    unknown = "outcome unknown; approved by owner; it may have taken effect"
    assert standings(await chat_page(visitor)) == [denied, unknown]


async def test_a_decision_on_a_childs_call_is_shown(mesh, visitor):
    run = await mesh.start("orders.relay", conversation="c")
    await run.approve((await prompt_of(run)).id)
    await run.result()

    assert "orders.refund Amount: 5: approved by owner" in await chat_page(visitor)


async def test_typed_text_approves_nothing(mesh, visitor):
    run = await mesh.start("orders.buy", conversation="c")
    prompt = await prompt_of(run)
    assert "Send as the answer" not in await chat_page(visitor)

    refused = await visitor.submit("chat", text="yes", answers=f"{run.id} {prompt.id}")

    assert refused.is_error
    assert [each.id for each in (await run.get()).prompts] == [prompt.id]


@pytest.mark.slow
async def test_a_long_chat_hides_no_other_and_keeps_its_title(mesh, visitor):
    await finish(mesh, "assistant", "Hello\nthere", "a")
    await finish(mesh, "orders", "Tea", "b")
    for number in range(110):
        await finish(mesh, "orders", f"Cup {number}")

    assert recent((await visitor.get("chat")).text) == ["Cup 0", "Tea", "Hello"]


@pytest.mark.parametrize("agent", ["assistant", "orders"])
async def test_a_forgotten_conversation_leaves_the_recent_list(mesh, visitor, agent):
    await finish(mesh, agent, "Kept", "kept")
    await finish(mesh, agent, "Secret")

    await ask(mesh, "ConversationService/ForgetConversation", conversation_id="c")

    assert recent((await visitor.get("chat")).text) == ["Kept"]


@pytest.mark.slow
@pytest.mark.parametrize(("imported", "replies", "pages"), [(130, 1, 1), (300, 27, 3)])
async def test_every_message_of_an_imported_conversation_is_shown_once(
    mesh, visitor, imported, replies, pages
):
    roles = ROLE_USER, ROLE_AGENT
    turns = [{"role": roles[at % 2], "content": f"Line {at}."} for at in range(imported)]
    await ask(mesh, "ConversationService/AppendTurns", conversation_id="c", turns=turns)
    for number in range(imported, imported + replies):
        await chat(mesh, f"Line {number}.")

    shown, address = [], "chat?conversation=c"
    while address:
        page = (await visitor.get(address)).text
        shown.insert(0, re.findall(r">Line (\d+)\.</p>", page))
        address = next((each for each, label in links(page, "button") if label == "Earlier"), "")

    assert [int(each) for page in shown for each in page] == [*range(imported + replies)]
    assert len(shown) == pages


async def test_a_key_is_offered_only_what_it_is_granted(hailwire, visitor, stranger):
    narrow = await stranger().sign_in(await hailwire.new_key(["task:orders"]))

    assert "Attach files" in (await visitor.get("chat")).text
    assert "Attach files" not in (await narrow.get("chat")).text
    assert "needs the grant" in (await narrow.get("chat?agent=assistant")).text


@pytest.mark.parametrize("backend_settings", [{}], ids=["no model"])
async def test_with_no_model_no_other_agent_stands_in_for_the_assistant(visitor, house):
    usual, asked = [(await visitor.get(each)).text for each in ("chat", "chat?agent=assistant")]

    assert ("LLM_MODEL_ID" in usual, "Talk to orders" in usual) == (True, True)
    assert ("LLM_MODEL_ID" in asked, "Talk to orders" in asked) == (True, False)
    assert re.findall(r"selected>(.*?)<", asked) == ["Choose an agent"]
    assert (await visitor.submit("chat", agent="", text="Hello")).status_code == 400
    assert house.paid == []


@pytest.mark.parametrize("backend_settings", [{}], ids=["no model"])
async def test_an_assistant_that_has_gone_invites_no_message(hailwire, visitor):
    former = hw.Agent("assistant")

    @former.task
    async def answer(task): ...

    async with former.serve(await hailwire.connect(), drain_seconds=0):
        assert "Write below to begin" in (await visitor.get("chat")).text

    async def page_with_advice():
        text = (await visitor.get("chat")).text
        return "LLM_MODEL_ID" in text and text

    page = await until(page_with_advice)
    assert ("Write below to begin" in page, page.count("LLM_MODEL_ID")) == (False, 1)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('{"to":"bo","cc":["a","b"],"at":{"day":5}}', "To: bo, Cc: (a, b), At: (Day: 5)"),
        (json.dumps({"id": "0" * 24 + "abc123"}), "Id: …abc123"),
        (f"task {'0' * 24}abc123 is gone", "task …abc123 is gone"),
        ('"a\\nb\\u202e"', "a b\\u202e"),
        (json.dumps("x" * 101), "x" * 100 + "…"),
        ("null", ""),
    ],
)
def test_a_call_is_told_without_json_or_long_ids(text, line):
    assert brief(text) == line


@pytest.mark.slow
async def test_a_message_goes_to_the_agent_that_is_shown(hailwire, page, model, house):
    model.will("Hello.")
    await page.set_viewport_size({"width": 390, "height": 700})
    await page.goto(f"{hailwire.http_url}/console/chat?agent=orders")

    await page.get_by_label("Agent", exact=True).select_option("assistant")
    await expect(page.get_by_role("heading", name="Talk to assistant")).to_be_visible()
    await say(page, "Good day")

    await expect(page.locator(".prose")).to_have_text("Hello.")
    assert house.paid == []

    await page.get_by_role("link", name="New chat").click()
    await expect(page.get_by_text("Talk to assistant")).to_be_visible()
    await expect(button(page, "Earlier chats")).to_be_in_viewport(ratio=1)
    await button(page, "Earlier chats").click()
    await page.get_by_role("link", name="Good day").click()
    await expect(page.locator(".prose")).to_have_text("Hello.")


@pytest.mark.slow
async def test_the_box_answers_a_waiting_question(hailwire, page, mesh):
    await page.goto(f"{hailwire.http_url}/console/chat?conversation=c")
    answering = page.get_by_label("Send as the answer to orders: Which colour?")
    first = await mesh.start("orders.colour", "Paint", conversation="c")
    await expect(answering).to_be_checked()

    await say(page, "blue")

    assert (await first.result()).text == "Painted blue."
    assert len((await ask(mesh, "TaskService/ListTasks")).tasks) == 1
    await expect(answering).to_be_hidden()

    await page.get_by_label("Message").fill("Written before the question")
    second = await mesh.start("orders.colour", "Again", conversation="c")
    await expect(answering).not_to_be_checked()
    await answering.check()
    await second.answer("red")
    await expect(page.get_by_role("alert")).to_contain_text("no longer waits")


@pytest.mark.slow
async def test_a_selection_survives_while_an_answer_streams(page, model):
    pieces = asyncio.Queue()

    async def lines():
        while piece := await pieces.get():
            yield f"data: {json.dumps(chunk(content=piece))}\n\n"
        yield f"data: {json.dumps(chunk('stop'))}\n\ndata: [DONE]\n\n"

    model.will(StreamingResponse(lines(), media_type="text/event-stream"))
    pieces.put_nowait("- Take the early train")
    await say(page, "Go")
    await page.locator(".prose li").evaluate(
        "item => getSelection().setBaseAndExtent(item.firstChild, 9, item.firstChild, 14)"
    )

    # The last two change the shape of the Markdown around the selection.
    for piece, word in ((" to Bergen", "Bergen"), (" **today**", "today"), ("\n\n- Rest", "Rest")):
        pieces.put_nowait(piece)
        await expect(page.locator(".prose")).to_contain_text(word)
        assert await page.evaluate("getSelection().toString()") == "early"
    pieces.put_nowait("")


@pytest.mark.slow
async def test_the_chat_says_what_was_decided_in_place(hailwire, page, mesh):
    await prompt_of(await mesh.start("orders.buy", conversation="c"))
    await page.goto(f"{hailwire.http_url}/console/chat?conversation=c")

    await button(page, "Approve").click()

    await expect(page.locator("main > .note")).to_contain_text("orders.refund")
    await expect(page.locator(".call summary")).to_contain_text("done; approved by owner")
