"""The LangGraph example and a hand-written loop, killed mid-run, with a scripted model."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import hailwire as hw
from hailwire.settings import Settings
from tests.support.commands import EXAMPLES
from tests.support.journals import journal
from tests.support.programs import until

pytestmark = pytest.mark.slow

# The arguments of each turn's tool calls: two at once, one that is invalid, one more, then none.
TURNS = [[{"city": "Oslo"}, {"city": "Bergen"}], [{"town": "Bodø"}], [{"city": "Bodø"}], []]


class ScriptedModel(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        turn = sum(message["role"] == "assistant" for message in request["messages"])
        server.asked.append((turn, request["messages"]))
        if turn == server.hangs_at and not server.released.is_set():
            server.released.wait()
            return
        name = request["tools"][0]["function"]["name"]
        calls = [
            {
                "id": f"call_{len(server.asked)}_{position}",
                "index": position,
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments)},
            }
            for position, arguments in enumerate(TURNS[turn])
        ]
        message = {"role": "assistant", "content": "" if calls else "Booked.", "tool_calls": calls}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
        self.send_response(200)
        body, kind = json.dumps({"choices": [choice], "usage": usage}), "application/json"
        if request.get("stream"):
            choice["delta"] = choice.pop("message")
            event = json.dumps({"choices": [choice], "usage": usage})
            body, kind = f"data: {event}\n\ndata: [DONE]\n\n", "text/event-stream"
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(body.encode())


@pytest.fixture
def model(shell):
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedModel) as server:
        server.asked, server.released = [], threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # A developer's own proxy or tracing settings would send the test's traffic elsewhere.
        shell.env = {
            name: value
            for name, value in shell.env.items()
            if not name.upper().startswith(("LANGSMITH_", "LANGCHAIN_", "OPENAI_"))
            and not name.upper().endswith("_PROXY")
        }
        shell.env["LLM_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}/v1"
        shell.env |= {"LLM_API_KEY": "unused", "LLM_MODEL_ID": "scripted"}
        yield server
        server.released.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("program", "killed_at"),
    [(EXAMPLES / "langgraph_agent.py", 1), (Path(__file__).with_name("hand_written_graph.py"), 3)],
    ids=["durable", "by hand"],
)
async def test_a_killed_graph_repeats_no_effect_and_no_recorded_model_call(
    shell, model, program, killed_at
):
    model.hangs_at = killed_at
    bookings = shell.folder / "bookings.log"
    await shell.serve()
    worker = await shell.run_agents(program)
    async with hw.connect(settings=Settings(data=shell.folder / ".hailwire")) as mesh:
        run = await mesh.start("travel", "Book my trip")
        await until(lambda: len(model.asked) > killed_at)
        assert {"Oslo", "Bergen"} <= set(bookings.read_text().split())

        worker.kill()
        model.released.set()
        await shell.run_agents(program)

        assert not (await run.wait()).prompts
        result = await run.result()
        assert "lost" in [update.kind for update in await journal(run)]
    assert result.text == "Booked."
    assert result.task.token_count == 10 * len(TURNS)
    assert sorted(bookings.read_text().split()) == ["Bergen", "Bodø", "Oslo"]
    # Only the request that was never answered is sent again, and with the same conversation.
    assert [turn for turn, _ in model.asked] == sorted([*range(len(TURNS)), killed_at])
    assert model.asked[killed_at] == model.asked[killed_at + 1]
