import pytest

import hailwire as hw
from tests.support.chats import chat
from tests.support.scripted_model import call


@pytest.fixture
def backend_settings(backend_settings):
    return backend_settings | {"toolkits": ["wisps"]}


def add(id, a, b=1, **more):
    return {"id": id, "tool": "office.add", "arguments": {"a": a, "b": b}, **more}


SEND = {"id": "send", "tool": "office.send", "arguments": {"to": "me", "text": "hi"}}


async def outcomes(mesh, *wisps):
    run = await mesh.start("wisps", [{"steps": steps} for steps in wisps])
    return (await run.result()).value["wisps"]


async def test_direct_steps_pass_values_on_and_cost_no_tokens(mesh, model):
    run = await mesh.start("wisps", {"steps": [add("x", 1), add("y", "{{ steps.x.result }}", 40)]})

    result = await run.result()

    assert result.value["wisps"] == [{"description": "", "status": "succeeded", "result": 42}]
    assert (model.requests, result.task.token_count) == ([], 0)


async def test_a_model_step_sees_only_its_prompt_and_its_reply_stays_text(mesh, model, office):
    model.will('{"names": ["ada", "{{steps.x.result}}"]}')
    schema = {"type": "object", "required": ["names"]}
    think = {"id": "m", "prompt": "Name {{steps.x.result}}", "output_schema": schema}
    each = {"arguments": {"to": "{{item}}", "text": ""}, "for_each": "{{steps.m.result.names}}"}

    [outcome] = await outcomes(mesh, [add("x", 1), think, SEND | each])

    assert (outcome["result"], office.sent) == (["sent"] * 2, ["ada", "{{steps.x.result}}"])
    assert (model.texts()[-1], "tools" in model.requests[0]) == ("Name 2", False)


@pytest.mark.parametrize(
    ("step", "fault"),
    [
        (add("send", 1), "two steps have this id"),
        (add("y", "{{steps.later.result}}"), "not the result of an earlier step"),
        (add("y", "one"), "a is not of type"),
        (add("y", 1, skip_to="send"), "not a later step"),
        ({"id": "y", "tool": "office.ad"}, "office.add"),
        ({"id": "y"}, "either a tool or a prompt"),
        ({"id": "y", "prompt": "Hm", "output_schema": {"type": "word"}}, "is not valid"),
        ({"id": "y", "prompt": "Hm", "arguments": {"a": 1}}, "arguments go with a tool"),
    ],
)
async def test_a_wisp_is_checked_whole_before_any_step(mesh, office, step, fault):
    bad, good = await outcomes(mesh, [SEND, step], [add("x", 1)])

    assert (bad["failure"], good["result"], office.sent) == ("structural", 2, [])
    assert fault in bad["error"]


async def test_a_malformed_batch_runs_nothing(mesh, office):
    with pytest.raises(hw.TaskFailed, match=r"wisps\[1\]\.steps\[0\]\.tol"):
        await outcomes(mesh, [SEND], [{"id": "x", "tol": "office.add"}])
    assert office.sent == []


async def test_failures_are_classified(hailwire, mesh, model):
    flaky = hw.Agent("flaky")
    flaky.tool(name="fail")(lambda: 1 / 0)
    await hailwire.run(flaky)
    model.otherwise = "no JSON"
    fail = {"id": "f", "tool": "flaky.fail"}

    *failed, skipping = await outcomes(
        mesh,
        [fail],
        [add("x", 1), add("y", "{{steps.x.result.nothing}}")],
        [{"id": "m", "prompt": "Think", "output_schema": {"type": "object"}}],
        [fail | {"skip_to": "y"}, SEND, add("y", 1)],
    )

    assert [each["failure"] for each in failed] == ["external", "data", "judgment"]
    assert (skipping["result"], [*skipping["failed_steps"]]) == (2, ["f"])


async def test_wisps_run_side_by_side(mesh, office):
    slow = [{"id": "s", "tool": "office.slow"}]
    run = await mesh.start("wisps", [{"steps": slow}, {"steps": [SEND]}])
    async for _ in run:
        if office.sent:
            office.release.set()

    assert (await run.result()).value["succeeded"] == 2


async def test_a_models_wisps_need_the_same_approvals(mesh, model, office):
    model.will(call("spawn_wisps", definitions=[{"steps": [add("x", 1), SEND]}]))
    run = await mesh.start("assistant", "Add and mail")

    [prompt] = (await run.wait()).prompts
    assert (prompt.subject, office.sent) == ("office.send", [])
    await run.approve(prompt.id)
    await run.result()
    assert office.sent == ["me"]
    assert '"succeeded":1' in model.texts(1)[-1]

    model.will(call("spawn_wisps", definitions=[{"steps": [add("x", 1)]}]), "Two.")
    assert (await chat(mesh, "Add")).text == "Two."
