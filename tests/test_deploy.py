"""deploy/ and releases, checked with the real tools. No container engine runs here.

A folder stands for the container's root, and free loopback ports for its addresses.
"""

import json
import re
import shutil
import signal
import ssl
import sys
from pathlib import Path
from uuid import uuid4

import httpx
import pytest
import trustme
import yaml

from tests.support.programs import ROOT, free_port, program, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/hailwire"
WORKFLOW = ROOT / ".github/workflows/release.yml"
LEAST_VALUES = {"image": "hailwire:1", "database": {"secret": "db"}, "allowPlaintext": True}
ODD_TEXT = 'a "b": {{ .Release.Name }} $(HOME) \\ # é\n---\nkind: Pod'


def instructions(name):
    return re.findall(rf"^{name} (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)


async def start_as_container(shell, variables, arguments, volume, port):
    """Starts the image's entry point, with its variables and then these."""
    given = dict(each.split("=", 1) for each in instructions("ENV")) | variables
    del given["PATH"]
    assert Path(given["HAILWIRE_DATA"]).is_relative_to(volume)
    # On loopback the server does not ask for this, though it would in the container.
    assert given.get("HAILWIRE_TLS_CERT") or given["HAILWIRE_ALLOW_PLAINTEXT"] == "true"
    local = {"0.0.0.0:5200": f"127.0.0.1:{port}", "0.0.0.0:5201": "127.0.0.1:0"}
    for name in ("HAILWIRE_GRPC", "HAILWIRE_HTTP"):
        given[name] = local[given[name]]
    shell.env |= {k: f"{shell.folder}{v}" if v.startswith("/") else v for k, v in given.items()}
    entry_point, default = (json.loads(instructions(each)[0]) for each in ("ENTRYPOINT", "CMD"))
    return await shell.start(*entry_point, *(arguments or default)).says("Ctrl-C stops")


async def compose(shell, **passwords):
    shutil.copy(DEPLOY / "compose.yaml", shell.folder)
    text = (DEPLOY / ".env.example").read_text()
    for name, password in passwords.items():
        text = text.replace(f"{name}=\n", f"{name}={password}\n")
    dotenv = shell.folder / ".env"
    dotenv.write_text(text)
    result = await shell.run(program("docker-compose"), "config", "--format=json")
    dotenv.unlink()  # Or the server would read it too.
    return result


async def helm(shell, *command, **values):
    (shell.folder / "values.json").write_text(json.dumps(LEAST_VALUES | values))
    return await shell.run(program("helm"), *command, CHART, "--values=values.json")


async def rendered(shell, **values):
    result = await helm(shell, "template", "hailwire", "--namespace=team", **values)
    assert result.returncode == 0, result.stderr
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(result.stdout) if o}


@pytest.mark.parametrize(
    ("given", "missing"),
    [("NATS_PASSWORD", "POSTGRES_PASSWORD"), ("POSTGRES_PASSWORD", "NATS_PASSWORD")],
)
async def test_compose_has_no_default_password(shell, given, missing):
    result = await compose(shell, **{given: "1a"})

    assert result.returncode != 0
    assert missing in result.stderr


async def test_what_compose_gives_starts_a_server_on_loopback(shell, postgres):
    result = await compose(shell, POSTGRES_PASSWORD="1a2b", NATS_PASSWORD="3c4d")
    assert result.returncode == 0, result.stderr
    services = json.loads(result.stdout)["services"]
    published = [port for each in services.values() for port in each.get("ports", [])]
    assert {port["host_ip"] for port in published} == {"127.0.0.1"}
    service, broker_port, port = services["server"], free_port(), free_port()
    # Compose's own command, since the fixture's broker would accept any password.
    name, *options = services["nats"]["command"]
    local = ["--addr=127.0.0.1", f"--port={broker_port}", "--http_port=-1", "--store_dir=nats"]
    await shell.start(program(name), *options, *local).says("Server is ready")
    variables = service["environment"]
    assert variables["HAILWIRE_DATABASE"] == (
        "postgresql://{POSTGRES_USER}:{POSTGRES_PASSWORD}@postgres:5432/{POSTGRES_USER}"
    ).format(**services["postgres"]["environment"])
    variables["HAILWIRE_DATABASE"] = postgres.new_database()
    broker = variables["HAILWIRE_BROKER"].replace("@nats:4222", f"@127.0.0.1:{broker_port}")
    variables["HAILWIRE_BROKER"] = broker
    check = [each.replace(":5200", f":{port}") for each in service["healthcheck"]["test"][1:]]
    assert (await shell.run(*check)).returncode != 0

    volume = service["volumes"][0]["target"]
    await start_as_container(shell, variables, service.get("command"), volume, port)

    await shell.output(*check)
    assert "web_browse" in await shell.hailwire("tools", "list", "--url", broker)


@pytest.mark.parametrize("tls", [False, True], ids=["plaintext", "tls"])
async def test_what_the_chart_gives_serves_mcp_tools_and_keeps_its_keys(shell, postgres, nats, tls):
    stub = {
        "command": sys.executable,
        "args": [
            str(ROOT / "tests/support/mcp_stub.py"),
            json.dumps([{"name": "echo", "inputSchema": {"type": "object"}}]),
        ],
        "env": {"TOKEN": "${WIKI_TOKEN}"},
    }
    values = {
        "broker": {"secret": "bus", "key": "nats"},
        "envSecrets": ["tokens"],
        "mcpServers": {"wiki": stub},
        "settings": {"broker_prefix": uuid4().hex, "max_queued_events": 2_000_000},
    } | ({"tlsSecret": "cert", "allowPlaintext": False} if tls else {})
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    leaf = authority.issue_cert("127.0.0.1")
    stored = {
        "db": {"url": postgres.new_database()},
        "bus": {"nats": nats.url},
        "tokens": {"WIKI_TOKEN": "abc"},
        "cert": {
            "tls.crt": leaf.cert_chain_pems[0].bytes().decode(),
            "tls.key": leaf.private_key_pem.bytes().decode(),
        },
    }
    lint = await helm(shell, "lint", "--strict", **values)
    assert lint.returncode == 0, lint.stdout
    objects = await rendered(shell, **values)
    stored |= {name: o["data"] for (kind, name), o in objects.items() if kind == "ConfigMap"}
    pod = objects["Deployment", "hailwire"]["spec"]["template"]["spec"]
    [container], variables, port = pod["containers"], {}, free_port()
    for source in container["envFrom"]:
        variables |= stored[(source.get("configMapRef") or source["secretRef"])["name"]]
    for each in container["env"]:
        reference = each["valueFrom"]["secretKeyRef"]
        variables[each["name"]] = stored[reference["name"]][reference["key"]]
    if pod.get("enableServiceLinks", True):
        variables["HAILWIRE_SERVICE_PORT"] = "5200"
    mounts = {each["name"]: each["mountPath"] for each in container["volumeMounts"]}
    for volume in pod["volumes"]:
        (folder := shell.folder / mounts[volume["name"]][1:]).mkdir()
        source = volume.get("configMap", {}).get("name") or volume.get("secret", {}).get(
            "secretName"
        )
        for name, text in stored.get(source, {}).items():
            (folder / name).write_text(text)
    [kept] = (mounts[each["name"]] for each in pod["volumes"] if "persistentVolumeClaim" in each)

    first = await start_as_container(shell, variables, container["args"], kept, port)
    key = (await shell.hailwire("key")).strip()
    first.signal(signal.SIGTERM)
    assert await first.status() == 0
    await start_as_container(shell, variables, container["args"], kept, port)

    probe = container["readinessProbe"]["httpGet"]
    url = f"{probe['scheme'].lower()}://127.0.0.1:{port}{probe['path']}"
    for host, is_known in (("hailwire.team.svc", True), ("other.example", False)):
        answer = httpx.get(url, headers={"host": host}, verify=trust, trust_env=False)
        assert answer.is_success == is_known
    client = ["--url", nats.url, "--key", key]

    async def called():
        return (await shell.run("hailwire", "call", "wiki.echo", "--json", *client)).stdout

    assert re.search(r'"TOKEN": ?"abc"', await until(called, 60))


async def test_values_stay_text_in_the_chart(shell):
    servers = {"wiki": {"url": "https://wiki.example/mcp", "description": ODD_TEXT}}
    settings = {"default_agent": ODD_TEXT, "a2a_v0_3": False, "toolkits": [], "dream_hours": 0}

    objects = await rendered(
        shell, image=ODD_TEXT, envSecrets=["007"], mcpServers=servers, settings=settings
    )

    [container] = objects["Deployment", "hailwire"]["spec"]["template"]["spec"]["containers"]
    assert container["image"] == ODD_TEXT
    assert {"secretRef": {"name": "007"}} in container["envFrom"]
    variables = objects["ConfigMap", "hailwire-env"]["data"]
    texts = [variables[f"HAILWIRE_{name.upper()}"] for name in settings]
    assert texts == [ODD_TEXT, "false", "none", "0"]
    mcp_file = objects["ConfigMap", "hailwire-mcp"]["data"]["mcp.json"]
    assert json.loads(mcp_file) == {"mcpServers": servers}


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"image": ""}, "set image"),
        ({"database": {}}, "set database.secret"),
        ({"allowPlaintext": False}, "set tlsSecret"),
        ({"allowPlaintext": "false"}, "set tlsSecret"),
        ({"settings": {"data": "/tmp"}}, "settings.data is set by the chart"),
        ({"settings": {"web": {"a": 1}}}, "settings.web is a table"),
    ],
)
async def test_the_chart_refuses_values_that_cannot_work(shell, values, advice):
    result = await helm(shell, "template", **values)

    assert result.returncode != 0
    assert advice in result.stderr


async def test_the_workflow_is_valid(shell):
    await shell.output(program("actionlint"), WORKFLOW)


async def test_a_release_branch_gives_its_version_to_the_packages(shell):
    await shell.output(program("git"), "clone", ROOT, ".")
    (shell.folder / ".venv/bin").mkdir(parents=True)
    (shell.folder / ".venv/bin/uv").symlink_to(Path(sys.executable).with_name("uv"))
    (shell.folder / ".venv/uv").touch()
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["packages"]["steps"]
    [script] = (step["run"] for step in steps if "run" in step)

    for branch, builds in (("v", False), ("very-new", False), ("v1.2.3-rc.1", True)):
        shell.env["GITHUB_REF_NAME"] = f"release/{branch}"
        result = await shell.run("bash", "-ec", script)
        assert (result.returncode == 0) == builds, result.stderr

    built = {each.name for each in shell.folder.glob("dist/hailwire*")}
    assert built == {"hailwire-1.2.3rc1-py3-none-any.whl", "hailwire-1.2.3rc1.tar.gz"}
    assert await shell.output("git", "status", "--porcelain") == ""
