#!/usr/bin/env python3
"""Stands in for Copilot's runtime: its JSON-RPC on stdio, with events from the file $SCRIPT."""

import json
import os
import sys
from pathlib import Path
from uuid import uuid4

script = Path(os.environ["SCRIPT"])
seen = {"environment": dict(os.environ), "pid": os.getpid()}


def send(**message):
    body = json.dumps({"jsonrpc": "2.0", **message}).encode()
    sys.stdout.buffer.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
    sys.stdout.flush()


while header := sys.stdin.buffer.readline():
    sys.stdin.buffer.readline()
    request = json.loads(sys.stdin.buffer.read(int(header.split(b":")[1])))
    params = seen[request["method"]] = request["params"]
    if request["method"] != "session.sendMessages":
        result = {"ok": True, "success": True, "protocolVersion": 3, "version": "1"}
        send(id=request["id"], result=result | {"sessionId": params.get("sessionId")})
        continue
    log = Path(os.environ["COPILOT_HOME"], "session-state", params["sessionId"], "events.jsonl")
    seen["log"] = [*map(json.loads, log.read_text().splitlines())]
    script.with_name("seen.json").write_text(json.dumps(seen))
    for kind, data in json.loads(script.read_text()):
        if kind == "exit":
            sys.exit(data)
        event = {
            "id": str(uuid4()),
            "timestamp": "2027-01-01T00:00:00Z",
            "type": kind,
            "data": data,
        }
        send(method="session.event", params={"sessionId": params["sessionId"], "event": event})
