"""`hailwire doctor`, `hailwire toolkit`, and the toolkits side by side."""

import datetime
import re
import signal

import pytest
import trustme

from hailwire import Agent, PermissionDenied
from hailwire.server.checks import check_all
from hailwire.settings import Settings
from tests.support.calls import ask
from tests.support.commands import HAILWIRE
from tests.support.mcp_setup import Bridged, answer_of, stub, write_servers
from tests.support.programs import free_port, program, until
from tests.support.scripted_model import ScriptedModel, call, refusal
from tests.support.web import web_server

SECRET = "open-sesame"
PROBE = call("get_check_number")


def repeat_result(request):
    return f"It is {request['messages'][-1]['content']}."


@pytest.fixture
def backend():
    return "sqlite"


@pytest.fixture
def model():
    return ScriptedModel()


@pytest.fixture
async def shell_with_model(shell, model):
    async with web_server(lambda _: model.app) as url:
        shell.env |= {"LLM_ENDPOINT": f"{url}/v1", "LLM_API_KEY": SECRET, "LLM_MODEL_ID": "m"}
        yield shell


async def examined(shell):
    """The exit status, and the verdict and text for each subject."""
    result = await shell.run(*HAILWIRE, "doctor")
    assert SECRET not in result.stdout
    assert not result.stderr
    rows = [re.split(r"  +", line, maxsplit=2) for line in result.stdout.splitlines()]
    return result.returncode, {subject: (verdict, text) for verdict, subject, text in rows}


@pytest.mark.slow
async def test_a_sound_folder_passes_and_is_left_as_it_was(shell_with_model, model, nats, tmp_path):
    model.will(PROBE, repeat_result)
    program("bwrap")
    write_servers(tmp_path, {"a": stub("t")})
    shell_with_model.env["HAILWIRE_BROKER"] = nats.url

    status, found = await examined(shell_with_model)

    assert status == 0, found
    assert {"database", "broker", "model m", "MCP server a", "sandbox"} <= found.keys()
    assert [each.name for each in tmp_path.iterdir()] == ["mcp.json"]
    assert {"save_memory", "web_browse", "execute_python_script", "a__t"} <= set(model.tools(0))


@pytest.mark.slow
async def test_no_model_is_not_ok(shell):
    _, found = await examined(shell)

    assert found["model"][0] == "WARN"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answers", "fix"),
    [
        ([refusal(402, "Insufficient credits")], "no credit"),
        ([refusal(429, "Rate limit reached", "rate_limit_exceeded")], "higher limit"),
        ([refusal(404, "The model does not exist", "model_not_found")], "against its list"),
        ([refusal(400, "Too long", "context_length_exceeded")], "raise the window"),
        ([refusal(400, "The prompt was filtered", "content_filter")], "filter settings"),
        ([refusal(503, "Down")], "server is running"),
        ([PROBE, refusal(400, "A signature is missing")], "A signature is missing); check"),
        (["Hello"], "did not call the tool"),
        (['{"name": "get_check_number"}'], "text_tool_calls"),
        ([[call("forget_memory"), PROBE], "Done"], "left out the result"),
    ],
)
async def test_each_fault_of_a_model_has_its_fix(model, answers, fix, tmp_path):
    model.will(*answers)
    async with web_server(lambda _: model.app) as url:
        own = {"llm_endpoint": f"{url}/v1", "llm_model_id": "m", "toolkits": []}
        *_, (subject, is_well, text) = await check_all(Settings(data=tmp_path, **own))

    assert (subject, is_well) == ("model m", False)
    assert fix in text
    assert model.faults == []


@pytest.mark.slow
async def test_each_fault_has_a_line_with_its_cure(shell_with_model, model, tmp_path):
    shell, nowhere = shell_with_model, f"127.0.0.1:{free_port()}"
    model.otherwise = refusal(401, f"Incorrect API key: {SECRET}")
    exits = {"command": "/bin/sh", "args": ["-c", "echo bad $KEY >&2"], "env": {"KEY": SECRET}}
    write_servers(tmp_path, {"a": exits, "b": {"url": f"http://{nowhere}/mcp?key={SECRET}"}})
    (tmp_path / "hailwire.toml").write_text(f"""
        database = "postgresql://ada:{SECRET}@{nowhere}/x"
        broker = "nats://ada:{SECRET}@{nowhere}"
        embedding_endpoint = "http://{nowhere}"
        embedding_model = "e"
        web = {{ brave_api_key = "{SECRET} x" }}
        scripts = {{ sandbox = "bubblewrap" }}
        grpc_services.till = {{ address = "{nowhere}", methods = ["shop.Till/*"] }}
    """)
    shell.env["PATH"] = str(tmp_path)
    cures = {
        "database": "`database`",
        "broker": "start it",
        "embeddings": "`embedding_*`",
        "model m": "LLM_",
        "MCP server a": "it exited: bad ${KEY}",
        "MCP server b": "mcp.json",
        "gRPC service till": "start it",
        "web": "brave_api_key",
        "sandbox": "apt-get install bubblewrap",
    }

    status, found = await examined(shell)

    assert status == 1
    assert {each for each, (verdict, _) in found.items() if verdict == "FAIL"} == cures.keys()
    for subject, cure in cures.items():
        assert cure in found[subject][1]

    shell.env["HAILWIRE_DATABSE"] = SECRET
    status, found = await examined(shell)
    assert status == 1
    assert "did you mean HAILWIRE_DATABASE" in found["settings"][1]


async def test_the_data_folder_of_a_running_server_passes_and_a_damaged_one_fails(hailwire):
    async def failures():
        return [each for each, is_well, _ in await check_all(hailwire.settings) if is_well is False]

    assert await failures() == []
    await hailwire.stop()
    for name in ("server.key", "hailwire.db"):
        (hailwire.settings.data / name).write_text("damaged")
    assert await failures() == ["data folder", "database"]
    hailwire.set(data=hailwire.settings.data / "server.key" / "inside")
    assert await failures() == ["data folder"]


async def test_a_toolkit_and_an_agent_never_share_a_name(tmp_path, caplog):
    own = Agent("web")
    own.tool(name="mine")(lambda: "mine")
    async with Bridged(tmp_path) as bridged:
        bridged.set(toolkits=["mcp", "web", "wisps"])
        mesh = await bridged.serve({"wisps": stub("t")}, own, down=["wisps"])

        await until(lambda: "rename the entry" in caplog.text)
        assert [each.name for each in await mesh.tools("web")] == ["web.mine"]
        assert "toolkit web is left out" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sqlite", "nats"])
async def test_a_toolkit_runs_apart_until_its_key_is_revoked(hailwire, mesh, shell, tmp_path):
    program("bwrap")
    (folder := tmp_path / "apart").mkdir()
    write_servers(
        folder,
        {"a": stub("t", env={"TOKEN": "${TOKEN}", "ROOT": "${ROOT}"}), "ungranted": stub("t")},
    )
    (folder / ".env").write_text(f"TOKEN={SECRET}\nROOT=here")
    grants = ["agent:mcp", "agent:a", "agent:web", "agent:scripts", "method:FileService/*"]
    key = await hailwire.new_key(grants, name="kit")
    shell.folder = folder
    shell.env |= {"HAILWIRE_URL": hailwire.url, "HAILWIRE_KEY": key}
    shell.env["HAILWIRE_BROKER_PREFIX"] = hailwire.settings.broker_prefix
    apart = shell.start(*HAILWIRE, "toolkit", "mcp", "web", "scripts")
    await apart.says("Ctrl-C stops")
    await apart.says("lacks the grant 'agent:ungranted'")

    first = await answer_of(mesh, "a.t")
    assert (first["env"]["ROOT"], SECRET in str(first)) == ("here", False)
    assert key not in first["env"].values()
    made = await mesh.call("scripts.execute_python_script", script="open('output/a', 'w')")
    assert made["files"]
    with pytest.raises(PermissionDenied, match="is private"):
        await mesh.call("web.web_browse", url=hailwire.http_url)

    await hailwire.restart()
    assert (await answer_of(mesh, "a.t"))["pid"] == first["pid"]

    await ask(hailwire.server.mesh, "KeyService/RevokeKey", key="kit")
    assert await apart.status() == 1
    assert "hailwire: UNAUTHENTICATED" in apart.output
    assert "Traceback" not in apart.output
    assert SECRET not in apart.output
    assert not (folder / ".hailwire").exists()
    stored = [each for each in hailwire.settings.data.rglob("*") if each.is_file()]
    assert not any(SECRET.encode() in each.read_bytes() for each in stored)


@pytest.mark.slow
async def test_a_toolkit_refuses_to_double_the_servers_and_stops_cleanly(unstarted, shell):
    hailwire = await unstarted.set(toolkits=["web"]).start()
    grants = ["agent:web", "agent:wisps", "tool:*"]
    shell.env |= {"HAILWIRE_URL": hailwire.url, "HAILWIRE_KEY": await hailwire.new_key(grants)}

    assert "the server runs web itself" in await shell.failure("toolkit", "web")
    apart = await shell.start(*HAILWIRE, "toolkit", "wisps").says("Ctrl-C stops")
    apart.signal(signal.SIGTERM)
    assert await apart.status() == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("last_year", "is_trusted", "verdict", "text"),
    [
        (2999, True, True, "valid for localhost until"),
        (2999, False, None, "give clients `tls_ca`"),
        (2001, True, False, "certificate has expired"),
    ],
)
async def test_the_certificate_is_tried(tmp_path, last_year, is_trusted, verdict, text):
    authority, pem, ca = trustme.CA(), tmp_path / "server.pem", tmp_path / "ca.pem"
    end = datetime.datetime(last_year, 1, 1, tzinfo=datetime.UTC)
    issued = authority.issue_cert("localhost", not_after=end)
    issued.private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca)
    tls = {"tls_cert": pem, "tls_key": pem, "tls_ca": ca if is_trusted else None}

    findings = await check_all(Settings(data=tmp_path / "data", toolkits=[], **tls))

    [found] = [each for each in findings if each[0] == "TLS"]
    assert found[1] is verdict
    assert text in found[2]
