"""The graph, skills, rules and dreams."""

from starlette.responses import Response

from hailwire.gateways.console.graph_layout import CELL_HEIGHT, CELL_WIDTH, placed
from hailwire.gateways.console.visit import Visit, get, post
from hailwire.views.diffs import changed_item, diff_of

SHOWN_TRIPLES = 30


@get("/graph")
async def graph(visit: Visit) -> Response:
    if text := visit["q"].strip():
        found = await visit.ask("GraphService/ExpandGraph", text=text, max_triples=SHOWN_TRIPLES)
    else:
        found = await visit.ask("GraphService/ListTriples", page_size=SHOWN_TRIPLES)
    links = [(each.subject.casefold(), each.object.casefold()) for each in found.triples]
    places = placed(links) if links else {}
    return visit.page(
        "graph",
        triples=found.triples,
        places=places,
        names={name.casefold(): name for t in found.triples for name in (t.subject, t.object)},
        width=max((x for x, _ in places.values()), default=0) + CELL_WIDTH / 2,
        height=max((y for _, y in places.values()), default=0) + CELL_HEIGHT / 2,
    )


@get("/skills")
async def skills(visit: Visit) -> Response:
    rules = (await visit.ask_if_granted("RuleService/ListRules")).rules
    return visit.page("skills", rules=rules, found=await visit.ask_page("SkillService/ListSkills"))


@get("/skill")
async def skill(visit: Visit) -> Response:
    return visit.page(
        "skill", skill=(await visit.ask("SkillService/GetSkill", name=visit["name"])).skill
    )


@post("/skill")
async def save_skill(visit: Visit) -> Response:
    old = (await visit.ask("SkillService/GetSkill", name=visit["name"])).skill
    kept = {"name": old.name, "see_also": old.see_also, "metadata_json": old.metadata_json}
    written = {"summary": visit["summary"], "body": visit["body"]}
    await visit.ask("SkillService/SaveSkill", version=visit.number("version"), **kept, **written)
    return visit.back("Saved. The earlier version is kept.")


@post("/rules")
async def add_rule(visit: Visit) -> Response:
    await visit.ask("RuleService/AddRule", text=visit["text"])
    return visit.back()


@post("/rules/{id}/remove")
async def remove_rule(visit: Visit) -> Response:
    await visit.ask("RuleService/RemoveRule", id_or_text=visit["id"])
    return visit.back("The rule is removed.")


@get("/dreams")
async def dreams(visit: Visit) -> Response:
    return visit.page("dreams", found=await visit.ask_page("DreamService/ListDreams"))


@get("/dreams/{id}")
async def dream(visit: Visit) -> Response:
    found = await visit.ask("DreamService/GetDream", id=visit["id"])
    changes = [(changed_item(each), diff_of(each)) for each in found.changes]
    return visit.page("dream", dream=found.dream, changes=changes)


@post("/dreams/{id}/undo")
async def undo(visit: Visit) -> Response:
    await visit.ask("DreamService/UndoDream", id=visit["id"])
    return visit.back("All is as it was before this dream.")
