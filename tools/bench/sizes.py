"""Small and large work through every client, one call at a time, to find the worst gap."""

import asyncio
import itertools
import random
import re
from collections.abc import Iterator
from pydoc_data.topics import topics

from tools.bench.clients import CLIENTS, sdk
from tools.bench.load import Cases, closed_loop, echoes
from tools.bench.processes import scratch_folder
from tools.bench.product import ECHO_AGENT, serving
from tools.bench.results import Reading, Row
from tools.bench.roles import Job

ECHO_BYTES = {"64 B": 64, "64 KiB": 64 * 1024, "1 MiB": 1024 * 1024}
MEMORY_COUNTS = (1_000, 20_000)
WORDS_PER_MEMORY = 30
FILL_IN_FLIGHT = 64
SHARE_OF_SECONDS = 1 / 6  # There are many rows.


def measure(seconds: float) -> Iterator[Reading]:
    seconds *= SHARE_OF_SECONDS
    with scratch_folder() as folder, serving(folder, ECHO_AGENT) as server:
        yield from server.drive("sizes:load_echo", 1, seconds)
    for count in MEMORY_COUNTS:
        with scratch_folder() as folder, serving(folder) as server:
            yield from server.drive("sizes:load_memory", 1, seconds, count)


async def load_echo(job: Job) -> list[Reading]:
    readings = []
    for size, size_bytes in ECHO_BYTES.items():
        readings += await _through_each_client(job, f"echo {size}", "echo", echoes(size_bytes))
    return readings


async def load_memory(job: Job, count: int) -> list[Reading]:
    contents = _contents()
    stored = list(itertools.islice(contents, count))
    await _save_all(job, iter(stored))
    # A memory's first words include its number, so it must be the best match for them.
    searches = ((" ".join(content.split()[:5]), content) for content in itertools.cycle(stored))
    saves = ((content, content) for content in contents)
    # Searches go first, since saves add to the count.
    return [
        *await _through_each_client(job, f"search {count:,} memories", "search", searches),
        *await _through_each_client(job, f"save past {count:,} memories", "save", saves),
    ]


async def _through_each_client(job: Job, label: str, operation: str, cases: Cases) -> list[Reading]:
    readings = []
    for name, open_client in CLIENTS.items():
        async with open_client(job) as client:
            run = getattr(client, operation)
            sample = await closed_loop(run, cases, job.in_flight, job.seconds)
        readings.append(Reading(Row(f"sizes: {label}, {name}", job.in_flight), sample))
    return readings


def _contents() -> Iterator[str]:
    """Numbered notes whose words are as common or rare as in Python's documentation."""
    words = re.findall(r"[A-Za-z]+", " ".join(topics.values()))
    chance = random.Random(0)
    for number in itertools.count():
        yield " ".join([f"note{number}", *chance.choices(words, k=WORDS_PER_MEMORY)])


async def _save_all(job: Job, contents: Iterator[str]) -> None:
    async def work() -> None:
        for content in contents:
            await client.save(content)

    async with sdk(job) as client, asyncio.TaskGroup() as group:
        for _ in range(FILL_IN_FLIGHT):
            group.create_task(work())
