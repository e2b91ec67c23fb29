"""Links to the files that a task gives."""

import pytest

from hailwire.v1.message_pb2 import Part

UPLOAD = "method:FileService/UploadFile"


async def test_a_link_needs_only_the_key_of_the_tasks_caller(hailwire, official, http):
    key = await hailwire.new_key(["task:desk", UPLOAD])
    other = await hailwire.new_key(["task:desk", "method:FileService/*"])
    [part] = (await (await official(key)).send(skill="attach")).artifacts[0].parts

    download = await http.get(part.url, headers={"x-api-key": key})

    assert download.content == b"<script>"
    assert download.headers["content-disposition"] == "attachment"
    for stranger, status in [("", 401), (other, 404)]:
        assert (await http.get(part.url, headers={"x-api-key": stranger})).status_code == status


@pytest.mark.parametrize("is_named", [False, True])
async def test_a_task_opens_no_other_file_even_if_it_echoes_the_id(hailwire, http, is_named):
    private = await hailwire.server.mesh.upload(b"private")
    mesh = await hailwire.connect(key := await hailwire.new_key(["task:desk"]))
    run = await mesh.start("desk.mirror", Part(file_id=private.id) if is_named else "hi")
    await run.result()
    http.headers["x-api-key"] = key

    assert (await http.get(f"/tasks/{run.id}")).status_code == 200
    assert (await http.get(f"/tasks/{run.id}/files/{private.id}")).status_code == 404
