import asyncio
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from hailwire import Mesh
from hailwire.cli.common.connection import connected
from hailwire.cli.common.listing import (
    MAX_UINT32,
    Limit,
    Version,
    Words,
    first_items,
    print_items,
    print_removed,
    truncate,
)
from hailwire.cli.common.output import (
    AsJson,
    escape_controls,
    one_line,
    print_fields,
    print_json,
    print_result,
)
from hailwire.v1 import skill_pb2 as pb
from hailwire.views.items import fields_of

MAX_NAMED_FILES = 20

app = typer.Typer(name="skills", help="Read, search, import and export skills.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="From list or search.")]
Starters = Annotated[bool, typer.Option("--starters", help="Include the starter skills.")]


@app.command("list")
@connected
async def list_skills(
    mesh: Mesh, limit: Limit = 1000, starters: Starters = False, as_json: AsJson = False
) -> None:
    """List skills by name."""
    _print_skills(await _list_summaries(mesh, limit, starters), as_json, "No skills in this space.")


@app.command()
@connected
async def show(mesh: Mesh, name: Name, version: Version = 0, as_json: AsJson = False) -> None:
    """Show a skill in full. This does not count as a use."""
    skill = await _get(mesh, name, version)
    if as_json:
        print_json(skill)
    else:
        print_fields(fields_of(skill) | {"body": ""})
        print("\n" + escape_controls(skill.body).rstrip("\n"))


@app.command()
@connected
async def search(
    mesh: Mesh, words: Words, limit: Limit = 8, starters: Starters = False, as_json: AsJson = False
) -> None:
    """Find the skills whose names and summaries best match some words."""
    request = pb.SearchSkillsRequest(query=" ".join(words), limit=limit, includes_starters=starters)
    found = await mesh.send("SkillService/SearchSkills", request)
    _print_skills(found.skills, as_json, "No skill matches.")


@app.command()
@connected
async def delete(mesh: Mesh, name: Name, as_json: AsJson = False) -> None:
    """Remove a skill and its versions."""
    await _get(mesh, name)  # Deleting a mistyped name would succeed.
    await mesh.send("SkillService/DeleteSkill", pb.DeleteSkillRequest(name=name))
    print_removed("name", name, as_json)


@app.command("import")
@connected
async def import_skills(
    mesh: Mesh,
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR", help="A skill's folder, or one above several.")
    ],
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Name the bad files, and import the rest.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Save each SKILL.md as a skill, or as its new version. One bad file stops them all."""
    from hailwire.sdk.skill_files import read_skills  # Slow to import.

    imported = []
    faults: list[str] = []
    files = await asyncio.to_thread(read_skills, folders, faults if skip_bad else None)
    for fault in faults:
        print(one_line(f"Skipped {fault}"), file=sys.stderr)
    for file in files:
        skill = (await mesh.send("SkillService/SaveSkill", file.request)).skill
        imported.append({"skill": skill, "file": str(file.path), "leftOut": file.left_out})
        if not as_json:
            print(f"Imported {skill.name}, at version {skill.version}.")
        notes = list(file.warnings)
        if file.left_out:
            more = " and more; --json lists all" * (len(file.left_out) > MAX_NAMED_FILES)
            notes.append(f"left out {', '.join(file.left_out[:MAX_NAMED_FILES])}{more}")
        for note in notes:
            print(one_line(f"{file.path}: {note}"), file=sys.stderr)
    if as_json:
        print_json(imported)


@app.command("export")
@connected
async def export_skills(
    mesh: Mesh,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="It is made if need be.")],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace files that differ from their skills.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write each skill to DIR/NAME/SKILL.md."""
    from hailwire.sdk.skill_files import write_skills  # Slow to import.

    skills = [await _get(mesh, each.name) for each in await _list_summaries(mesh, MAX_UINT32)]
    paths = await asyncio.to_thread(write_skills, skills, folder, overwrite)
    print_result(list(map(str, paths)), as_json, f"Exported {len(paths)} skill(s).")


async def _list_summaries(mesh: Mesh, limit: int, starters: bool = False) -> list[pb.Skill]:
    request = pb.ListSkillsRequest(includes_starters=starters)
    return await first_items(mesh, "SkillService/ListSkills", request, "skills", limit)


async def _get(mesh: Mesh, name: str, version: int = 0) -> pb.Skill:
    found = await mesh.send("SkillService/GetSkill", pb.GetSkillRequest(name=name, version=version))
    skill: pb.Skill = found.skill
    return skill


def _print_skills(skills: Iterable[pb.Skill], as_json: bool, if_empty: str) -> None:
    print_items(
        skills,
        as_json,
        ("SKILL", "VERSION", "USES", "SUMMARY"),
        lambda skill: (
            skill.name,
            skill.version or "starter",
            skill.use_count,
            truncate(skill.summary),
        ),
        if_empty,
    )
