"""A task's page, the list of tasks, and what can be done from them."""

import asyncio
import html
import re
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

import hailwire as hw
from hailwire.gateways.console import timeline
from hailwire.gateways.console.pages import task_list
from hailwire.v1.message_pb2 import Part
from tests.support.calls import ask
from tests.support.journals import agent_of, listed, parked, prompt_of
from tests.support.programs import until

pytestmark = pytest.mark.slow


class Order(BaseModel):
    item: str
    count: int = 1


@pytest.fixture
def shop():
    return SimpleNamespace(paid=[], is_open=False)


@pytest.fixture
def house(shop):
    agent = hw.Agent("shop")

    def ship(to):
        if not shop.is_open:
            raise hw.FailedPrecondition("the depot is shut")
        return f"shipped to {to}"

    @agent.task
    async def sell(task):
        await task.step("pay", shop.paid.append, task.text)
        return await task.step("ship", ship, "Oslo")

    @agent.task
    async def order(task, order: Order):
        return f"{order.count} of {order.item}"

    @agent.task(limit=hw.Limit(1))
    async def wait(task):
        await task.progress("Waiting for the bank")
        return [await task.receive("paid"), await task.receive("end")]

    @agent.task
    async def echo(task):
        return task.text

    return agent


def words_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.text)).split())


def rows_of(page):
    """The timeline's summaries."""
    found = re.findall(
        r'<details data-key="\w+ \d+ \w+">\s*<summary>(.*?)</summary>', page.text, re.S
    )
    return [words_of(SimpleNamespace(text=each)) for each in found]


def link_in(page, label):
    [url] = set(re.findall(rf'href="/console/([^"]*)">{label}', page.text))
    return html.unescape(url)


def ids_in(page):
    return re.findall(r'<tr data-key="(\w+)"', page.text)


def form_in(page, label):
    """The path and the hidden fields of the form with this button."""
    forms = re.findall(r'<form method="post" action="/console/(.*?)"(.*?)</form>', page.text, re.S)
    [(path, body)] = [each for each in forms if f">{label}" in each[1]]
    hidden = dict(re.findall(r'type="hidden" name="(request_id)" value="(.*?)"', body))
    return html.unescape(path), hidden


@pytest.fixture
def page_after(hailwire, mesh, visitor):
    async def run(work):
        await hailwire.run(agent_of(work))
        task = await (await mesh.start("a")).wait()
        return await visitor.get(f"tasks/{task.id}")

    return run


async def test_a_step_shows_its_arguments_and_its_result(mesh, visitor, shop):
    shop.is_open = True
    task = (await mesh.run("shop.sell", "tea", labels={"customer": "c7"})).task

    words = words_of(await visitor.get(f"tasks/{task.id}"))

    assert 'Arguments { "to": "Oslo" } Result "shipped to Oslo"' in words
    assert f"{task.id} customer=c7" in words


@pytest.mark.parametrize("effect", [hw.Effect.UNSAFE, hw.Effect.READ_ONLY])
async def test_parallel_steps_each_show_their_own_tokens(page_after, effect):
    async def work(task):
        charged, ended = asyncio.Event(), asyncio.Event()

        async def cheap():
            await charged.wait()
            await task.charge(10)

        async def costly():
            await task.charge(5000)
            charged.set()
            await ended.wait()

        slow = asyncio.ensure_future(task.step("costly", costly, effect=effect))
        await task.step("cheap", cheap, effect=effect)
        ended.set()
        await slow
        await task.charge(7)

    page = await page_after(work)

    shown = {each.partition(" · ")[0] for each in rows_of(page)}
    assert shown == {"costly done 5,000 tokens", "cheap done 10 tokens"}
    assert "7 tokens cannot be put on one step" in words_of(page)


async def test_a_models_tokens_go_to_the_step_that_ran_alone(mesh, model, visitor):
    model.will("Hello.")
    task = (await mesh.run("assistant", "Hi")).task

    rows = rows_of(await visitor.get(f"tasks/{task.id}"))

    assert any(each.startswith(f"model done {task.token_count:,} tokens") for each in rows)


async def test_an_assistants_answer_is_shown_once(mesh, model, visitor):
    model.will("It is raining.")
    task = (await mesh.run("assistant", "Hi")).task

    page = await visitor.get(f"tasks/{task.id}")

    assert "Output Download as text It is raining." in words_of(page)
    assert 'data-key="result"' not in page.text


async def test_a_cancelled_task_is_spelled_one_way(mesh, visitor):
    run = await mesh.start("shop.wait")
    await run.cancel(force=True)
    await run.wait()

    for path in "overview", "tasks?state=canceled", f"tasks/{run.id}":
        words = words_of(await visitor.get(path)).lower()
        assert ("cancelled" in words, "canceled" in words) == (True, False)


async def test_every_page_of_a_long_task_has_the_same_figures(page_after, visitor, monkeypatch):
    monkeypatch.setattr(timeline, "PAGE_BARS", 2)

    async def work(task):
        waiting = asyncio.ensure_future(task.receive("never"))
        for number in range(4):
            await task.step(f"step{number}", int)
        waiting.cancel()

    first = await page_after(work)
    last = await visitor.get(link_in(first, "Last"))

    assert "Steps 1 to 2 of 5" in words_of(first)
    assert "Steps 5 to 5 of 5" in words_of(last)
    [took] = {re.search(r"Took (\S+ \S+)", words_of(each))[1] for each in (first, last)}
    assert took in words_of(await visitor.get("tasks"))
    assert not re.search("running|never waiting", " ".join(rows_of(first)))


async def test_children_that_are_not_opened_are_counted(page_after, visitor, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_CHILDREN", 1)

    async def work(task):
        await asyncio.gather(*(task.delegate("shop.echo", str(each)) for each in range(3)))

    page = await page_after(work)

    assert "The steps of 2 children are not all shown here" in words_of(page)
    assert len(ids_in(await visitor.get(link_in(page, "list the children")))) == 3


async def test_a_long_result_is_cut_with_a_way_to_all_of_it(page_after, visitor):
    async def work(task):
        await task.step("read", lambda: "x" * 40_000 + "the end")

    page = await page_after(work)

    assert "Only the first 4,000 characters are shown" in page.text
    assert "the end" not in page.text
    assert "the end" in (await visitor.get(link_in(page, "See all of it"))).text


async def test_output_past_one_message_can_be_downloaded(page_after, visitor):
    async def work(task):
        for _ in range(5):
            await task.emit("x" * 2**20)
        await task.emit("the end")

    page = await page_after(work)

    assert "over 4 MiB of content" in page.text
    whole = await visitor.get(link_in(page, "Download all of its output"))
    assert whole.text == "x" * 5 * 2**20 + "the end"


async def test_a_reply_its_files_and_progress_notes_are_shown(page_after, visitor):
    async def work(task):
        await task.progress("Half way")
        return task.reply([Part(text="All done"), Part(raw=b"1,2", filename="sums.csv")])

    page = await page_after(work)

    assert "Reply All done" in words_of(page)
    assert rows_of(page) == ["note: Half way"]
    assert (await visitor.get(link_in(page, "sums.csv"))).content == b"1,2"
    assert "Half way" in words_of(await visitor.get(link_in(page, "Journal")))


async def test_a_file_in_a_result_can_be_downloaded(page_after, visitor):
    async def work(task):
        file = await task.step("save", task.mesh.upload, b"1,2", name="sums.csv")
        return {"report": {"file_id": file.file_id, "filename": file.filename}}

    page = await page_after(work)

    assert (await visitor.get(link_in(page, "sums.csv"))).content == b"1,2"


async def test_a_lost_workers_step_ends_where_it_was_cut_off(hailwire, mesh, visitor):
    entered = asyncio.Event()

    async def hang():
        entered.set()
        await asyncio.Future()

    async def work(task):
        await task.step("pay", hang)

    async with agent_of(work).serve(await hailwire.connect(), drain_seconds=0):
        run = await mesh.start("a")
        await entered.wait()

    async def page_once_lost():
        page = await visitor.get(f"tasks/{run.id}")
        return "Interruptions 1" in words_of(page) and "a, is down" in words_of(page) and page

    [cut_off, _] = rows_of(await until(page_once_lost))
    assert cut_off.startswith("pay interrupted")
    await hailwire.run(agent_of(work))
    await run.resolve((await prompt_of(run)).id, "done")
    await run.result()

    page = await visitor.get(f"tasks/{run.id}")
    assert rows_of(page)[0] == cut_off.replace("interrupted", "confirmed")
    assert "owner confirmed that it happened" in page.text


async def test_a_waiting_task_says_what_holds_it(mesh, visitor):
    first = await mesh.start("shop.wait")
    await parked(first)
    second = await mesh.start("shop.wait")

    async def is_held():
        return (await second.get()).held_by.target

    await until(is_held)
    page = await visitor.get(f"tasks/{second.id}")
    assert "It waits for the limit of shop.wait: 1 at a time." in page.text
    assert first.id in ids_in(await visitor.get(link_in(page, "See the other tasks")))

    await ask(mesh, "ControlService/PauseAgent", agent="shop")
    third = await mesh.start("shop.echo")
    assert "Its agent, shop, is paused." in (await visitor.get(f"tasks/{third.id}")).text


async def shows(visitor, run, words):
    async def page_with_words():
        page = await visitor.get(f"tasks/{run.id}")
        return words in words_of(page) and page

    return await until(page_with_words)


async def test_a_task_names_the_rate_that_holds_it(hailwire, mesh, visitor):
    agent = hw.Agent("post")

    @agent.task(rate="1/h")
    async def send(task):
        return "sent"

    await hailwire.run(agent)
    await mesh.run("post.send")

    held = await mesh.start("post.send")

    await shows(visitor, held, "It waits for the rate of post.send: 1 in 3,600 s.")


async def test_a_task_leads_to_the_one_ahead_in_its_conversation(hailwire, mesh, visitor):
    entered, release = asyncio.Event(), asyncio.Event()

    async def work(task):
        entered.set()
        await task.step("hold", release.wait)

    await hailwire.run(agent_of(work))
    first = await mesh.start("a", conversation="c")
    await entered.wait()
    second = await mesh.start("a", conversation="c")

    page = await shows(visitor, second, "It is queued behind another task of its conversation.")

    assert ids_in(await visitor.get(link_in(page, "See the other tasks"))) == [first.id]
    release.set()
    await second.result()
    assert "queued behind" not in (await visitor.get(f"tasks/{second.id}")).text


async def test_a_task_names_another_agent_that_is_down(hailwire, mesh, visitor):
    depot = hw.Agent("depot")

    @depot.task
    async def ship(task):
        return "shipped"

    async def work(task):
        await task.delegate("depot.ship")

    async with depot.serve(await hailwire.connect(), drain_seconds=0):
        await hailwire.run(agent_of(work))
    run = await mesh.start("a")

    await shows(visitor, run, "It waits for depot, which is down.")

    await hailwire.run(depot)
    await run.result()
    assert "is down" not in (await visitor.get(f"tasks/{run.id}")).text


async def test_a_task_with_no_model_calls_has_a_page_that_says_so(mesh, visitor):
    task = (await mesh.run("shop.echo")).task

    page = await visitor.get(f"tasks/{task.id}/context")

    assert (page.status_code, "No model call is recorded" in page.text) == (200, True)


async def test_the_list_tells_tasks_apart_and_searches_them(mesh, visitor):
    tea = (await mesh.run("shop.echo", "Green tea", labels={"customer": "c7, north"})).task.id
    cups = (await mesh.run("shop.order", {"item": "cups"}, labels={"a": "1", "b": "2"})).task.id

    assert f"shop. echo Green tea {tea} customer=c7, north" in words_of(await visitor.get("tasks"))
    for query, found in [
        ({"q": "TEA green"}, [tea]),
        ({"q": "cups"}, [cups]),
        ({"q": cups[:-1]}, [cups]),
        ({"q": "beef"}, []),
        ({"labels": "customer=c7, north"}, [tea]),
        ({"labels": "a=1, b=2"}, [cups]),
        ({"agent": "shop.order"}, [cups]),
        ({"newer": "1h"}, [cups, tea]),
        ({"older": "1h"}, []),
        ({"since": "2001-01-01T00:00:00Z"}, [cups, tea]),
        ({"before": "2001-01-01T00:00:00Z"}, []),
    ]:
        assert ids_in(await visitor.get("tasks", params=query)) == found, query
    refused = await visitor.get("tasks?newer=soon")
    assert refused.status_code == 400
    assert ('value="soon"' in refused.text, "such as 45s" in refused.text) == (True, True)


async def test_a_search_says_how_far_it_read_and_goes_on(mesh, visitor, monkeypatch):
    monkeypatch.setattr(task_list, "SEARCHED_TASKS", 2)
    oldest, *_ = [(await mesh.run("shop.echo", each)).task.id for each in ("tea", "x", "y")]

    page = await visitor.get("tasks?q=tea")

    assert "0 matches among the latest 2 tasks" in page.text
    assert ids_in(await visitor.get(link_in(page, "Search older tasks"))) == [oldest]


async def test_many_matches_come_a_page_at_a_time(mesh, visitor, monkeypatch):
    monkeypatch.setattr(task_list, "PAGE_SIZE", 1)
    older, _, newer = [(await mesh.run("shop.echo", each)).task.id for each in ("tea", "x", "tea")]

    page = await visitor.get("tasks?q=tea")

    assert ids_in(page) == [newer]
    assert ids_in(await visitor.get(link_in(page, "Search older tasks"))) == [older]


async def test_going_back_to_the_list_keeps_its_filter(mesh, visitor):
    await mesh.run("shop.echo", "tea & cake")
    found = await visitor.get("tasks", params={"q": "tea &", "state": "completed"})

    page = await visitor.get(link_in(found, r"shop\.<wbr>echo"))

    assert (await visitor.get(link_in(page, "← Tasks"))).url.params == found.url.params


async def test_a_chosen_handler_starts_once_with_typed_input(mesh, visitor):
    form = await visitor.get(link_in(await visitor.get("start"), "shop.order"))
    path, hidden = form_in(form, "Start it")
    item, count = re.findall(r'<label for="(.*?)"', form.text)

    refused = await visitor.submit(path, **hidden, **{item: "cups", count: "many"})
    assert (refused.status_code, "cups</textarea>" in refused.text) == (400, True)
    fields = {item: "cups", count: "3", "labels": "customer=c7"} | hidden
    await asyncio.gather(visitor.submit(path, **fields), visitor.submit(path, **fields))

    [task] = await listed(mesh)
    assert task.labels == {"customer": "c7"}
    assert (await mesh.task(task.id).result()).value == "3 of cups"


@pytest.mark.parametrize(("seconds", "text"), [(259_200, "3 days"), (5400, "90 min"), (90, "90 s")])
async def test_a_signals_time_limit_is_in_a_fitting_unit(hailwire, mesh, visitor, seconds, text):
    async def work(task):
        await task.receive("paid", timeout=seconds)

    await hailwire.run(agent := agent_of(work))
    await parked(run := await mesh.start(agent.name))

    assert f"paid for up to {text}" in words_of(await visitor.get(f"tasks/{run.id}"))


async def test_a_signal_is_sent_once(mesh, visitor):
    run = await mesh.start("shop.wait")
    await parked(run)
    form = await visitor.get(link_in(await visitor.get(f"tasks/{run.id}"), "Send a signal"))
    path, hidden = form_in(form, "Send it")
    assert 'name="name" value="paid"' in form.text

    assert (await visitor.submit(path, **hidden, name="paid", data="{")).status_code == 400
    for note in ("is sent", "had been sent already"):
        page = await visitor.submit(path, **hidden, name="paid", data='{"euros": 7}')
        assert f"The signal paid {note}." in page.text

    await run.signal("end")
    assert (await run.result()).value == [{"euros": 7}, None]
    assert "had already ended as completed" in (await visitor.submit(f"tasks/{run.id}/stop")).text


async def test_a_retry_says_what_will_repeat_and_happens_once(mesh, visitor, shop):
    run = await mesh.start("shop.sell", "tea")
    await run.wait()

    page = await visitor.get(link_in(await visitor.get(f"tasks/{run.id}"), "Run again"))
    assert "results of 1 step, and" in page.text
    assert "This will run again: ship#1 unsafe Retry it" in words_of(page)
    path, _ = form_in(page, "Retry it")
    await visitor.submit(path)
    failed_again = await run.wait()
    shop.is_open = True

    assert "had been retried already" in (await visitor.submit(path)).text
    assert await run.get() == failed_again
    await visitor.submit(form_in(await visitor.get(page.url), "Retry it")[0])
    assert ((await run.result()).value, shop.paid) == ("shipped to Oslo", ["tea"])
    rows = rows_of(await visitor.get(f"tasks/{run.id}"))
    assert [e.split()[1] for e in rows if e.startswith("ship")] == ["failed", "failed", "done"]


async def test_a_fork_says_what_will_repeat_and_happens_once(mesh, visitor, shop):
    shop.is_open = True
    task = (await mesh.run("shop.sell", "tea")).task

    page = await visitor.get(f"tasks/{task.id}/rerun", params={"step": "pay#1"})
    assert "will happen again: pay#1 unsafe ship#1 unsafe" in words_of(page)
    path, _ = form_in(page, "Fork from")
    [url] = {(await visitor.submit(path)).url.path for _ in range(2)}

    await mesh.task(url.rpartition("/")[2]).result()
    assert shop.paid == ["tea", "tea"]


async def test_the_forms_of_a_long_task_suggest_its_signal_and_take_any_step(
    hailwire, mesh, visitor
):
    async def work(task):
        await task.receive("early")
        for number in range(2100):
            await task.step("count", asyncio.sleep, 0, number, effect=hw.Effect.READ_ONLY)
        await task.receive("paid")

    await hailwire.run(agent_of(work))
    run = await mesh.start("a")
    await run.signal("early")
    async for update in run:
        if update.entry.target == "paid":
            break

    assert "is waiting for paid." in words_of(await visitor.get(f"tasks/{run.id}/signal"))
    await run.signal("paid")
    await run.result()
    page = await visitor.get(f"tasks/{run.id}/rerun", params={"step": "count#2100"})
    assert '<input name="step" value="count#2100"' in page.text
    assert "Fork from count#2100" in page.text


async def test_a_key_is_offered_only_what_it_may_do(hailwire, mesh, stranger):
    run = await mesh.start("shop.sell")
    await run.wait()
    overseer = await stranger().sign_in(await hailwire.new_key(["task:shop", "oversee:shop"]))
    outsider = await stranger().sign_in(await hailwire.new_key(["tool:shop.*"]))

    page = await overseer.get(f"tasks/{run.id}/rerun")

    assert ("Retry it" in page.text, "approve:shop.sell" in page.text) == (False, True)
    assert "Start a task" in (await overseer.get("tasks")).text
    assert "/start" not in (await outsider.get("tasks")).text
    assert "assistant" not in words_of(await overseer.get("start"))


async def test_the_list_and_the_page_follow_a_task_by_keyboard(hailwire, mesh, page):
    from playwright.async_api import expect

    await page.goto(f"{hailwire.http_url}/console/tasks?agent=shop.wait")
    run = await mesh.start("shop.wait")
    await page.get_by_role("link", name="shop.wait").press("Enter")
    await expect(page.get_by_text("Latest note: Waiting for the bank")).to_be_visible()
    row = page.locator("details", has_text="signal paid").first
    await row.locator("summary").press("Enter")

    await run.signal("paid", "seven euros")
    await run.signal("end")

    await expect(page.locator("h1")).to_contain_text("completed")
    await expect(row.get_by_text("seven euros")).to_be_visible()
    await expect(row.locator("summary")).to_be_focused()
