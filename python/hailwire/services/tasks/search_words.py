"""Whether a web search would carry out words that may be private."""

import re

from hailwire.rpc.content import text_of
from hailwire.search.analysis import STOP_WORDS
from hailwire.services.tasks.ledger import Ledger
from hailwire.services.tasks.live import LiveTask
from hailwire.v1 import journal_pb2 as kinds

WEB_SEARCH = "web.web_search"
_WORD = re.compile(r"[^\W_]+|[^\w\s!-~]")
_TELLING = (kinds.ENTRY_KIND_CREATED, kinds.ENTRY_KIND_CALL, kinds.ENTRY_KIND_OUTCOME)


async def has_new_words(ledger: Ledger, live: LiveTask, query: str) -> bool:
    """Any but those of the caller, of what the web gave, and of searches that have been made.

    Another tool's result vouches for none, since that is where private text comes from.
    """
    await ledger.committed()
    return await _lacks_any(ledger, live, _words(query) - STOP_WORDS)


async def _lacks_any(ledger: Ledger, live: LiveTask, unseen: set[str]) -> bool:
    after, parent = 0, live.swayed_parent
    searches: dict[str, str] = {}
    while unseen and (page := await ledger.entries(live, after, live.saved_sequence, _TELLING)):
        after = page[-1].sequence
        for entry in page:
            if entry.kind == kinds.ENTRY_KIND_CREATED and not parent:
                unseen -= _words(text_of(entry.payload.message.parts))
            elif entry.kind == kinds.ENTRY_KIND_CALL:
                searches[entry.step] = entry.payload.json if entry.target == WEB_SEARCH else ""
            elif entry.step.startswith("call:web.") and entry.payload.json:
                said = f"{entry.payload.json} {searches.get(entry.step, '')}"
                unseen -= _words(said.replace("\\n", " "))
    return await _lacks_any(ledger, parent, unseen) if parent and unseen else bool(unseen)


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.casefold()))
