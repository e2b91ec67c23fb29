"""A remote agent that answers as it is told to, for what the official SDK never does."""

import json

from starlette.requests import Request
from starlette.responses import JSONResponse, Response


def task(state, text=None, **status):
    artifacts = [{"artifactId": "a", "parts": [{"text": text}]}] if text else []
    status["state"] = f"TASK_STATE_{state}"
    return {"id": "t1", "contextId": "c1", "status": status, "artifacts": artifacts}


def error(code, message="no"):
    return {"error": {"code": code, "message": message}}


def stream(*events):
    lines = (json.dumps({"jsonrpc": "2.0", "id": 1, "result": each}) for each in events)
    return Response("".join(f"data: {line}\n\n" for line in lines), media_type="text/event-stream")


class Scripted:
    """Each method has a list of answers, of which the last is repeated."""

    def __init__(self):
        self.answers = {
            "SendMessage": [{"task": task("WORKING")}],
            "CancelTask": [task("CANCELED")],
        }
        self.calls, self.gate, self.interface = [], None, None

    def app_at(self, url):
        self.url = url

        async def serve(scope, receive, send):
            request = Request(scope, receive)
            response = self._card() if request.method == "GET" else await self._answer(request)
            await response(scope, receive, send)

        return serve

    def _card(self):
        url = self.interface or self.url
        interface = {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        return JSONResponse(
            {
                "name": "far",
                "capabilities": {"streaming": "SubscribeToTask" in self.answers},
                "skills": [{"id": "go", "tags": ["far"]}],
                "supportedInterfaces": [interface],
            }
        )

    async def _answer(self, request):
        call = await request.json()
        self.calls.append(call["method"])
        if self.gate:
            await self.gate.wait()
        answers = self.answers[call["method"]]
        answer = answers.pop(0) if len(answers) > 1 else answers[0]
        if isinstance(answer, Response):
            return answer
        outcome = answer if "error" in answer else {"result": answer}
        return JSONResponse({"jsonrpc": "2.0", "id": call["id"]} | outcome)
