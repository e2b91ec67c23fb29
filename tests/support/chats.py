async def chat(mesh, text, conversation="c", **options):
    run = await mesh.start("assistant", text, conversation=conversation, **options)
    assert not (await run.wait()).prompts
    return await run.result()
