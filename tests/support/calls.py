"""Any method of the contracts, with plain values for its request."""

from hailwire.rpc.method import method_at


async def ask(mesh, method, **fields):
    """A stream gives a list."""
    found, items = method_at(f"/hailwire.v1.{method}"), []

    async def receive(item):
        items.append(item)

    response = await mesh.send(method, found.request_type(**fields), receive)
    return items if found.streams_responses else response


async def save(mesh, content, **fields):
    return (await ask(mesh, "MemoryService/SaveMemory", content=content, **fields)).memory


async def found(mesh, query):
    results = (await ask(mesh, "MemoryService/SearchMemories", query=query)).results
    return [each.memory.content for each in results]


async def say(mesh, conversation_id, *texts, **fields):
    turns = [{"content": text} if isinstance(text, str) else text for text in texts]
    return await ask(
        mesh,
        "ConversationService/AppendTurns",
        conversation_id=conversation_id,
        turns=turns,
        **fields,
    )


async def turns_of(mesh, conversation_id, **fields):
    listing = ask(mesh, "ConversationService/ListTurns", conversation_id=conversation_id, **fields)
    return (await listing).turns


async def exported(mesh):
    return b"".join(each.data for each in await ask(mesh, "SpaceService/ExportItems"))
