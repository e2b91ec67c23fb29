"""Turns text in any language into search terms.

Rows keep their terms, so a change to what `analyse` returns needs a migration.
"""

import functools
import operator
import unicodedata

import regex
from whoosh.lang.porter2 import stem
from whoosh.lang.stopwords import stoplists
from whoosh.support.charset import accent_map

# A negation changes what is asked, and Will is a name.
STOP_WORDS: frozenset[str] = stoplists["en"] - {"no", "nor", "not", "will"}
MAX_WORD_LENGTH = 100

_LETTER = r"[\p{L}\p{N}\p{M}]"
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_TOKEN = regex.compile(
    rf"(?V1)([a-z](?:\+\+|#)|[{_LETTER}--{_UNSPACED}]+|\p{{Extended_Pictographic}})"
    rf"|([{_LETTER}&&{_UNSPACED}]+)"
)
# "can't" keeps its n.
_CONTRACTED_NOT = regex.compile(r"(?:(?<=\bcan)|(?<!\bca)n)['\u2019]t\b")
_WORD_BY_ITSELF = regex.compile(r"[\p{Han}\p{Hangul}]")
# Soft hyphens, joiners and the like. A zero-width space does part two words.
_INVISIBLE = regex.compile(r"(?V1)[\p{Default_Ignorable_Code_Point}--\u200b]+")
# Normalising takes quadratic time in a run of marks. Unicode's stream-safe limit is 30.
_EXCESS_MARKS = regex.compile(r"([\p{M}\uff9e\uff9f]{30})[\p{M}\uff9e\uff9f]+")
# Only marks that writers leave out: Indic vowel signs and Japanese voicing marks are spelling.
_ACCENTS = regex.compile(r"(?V1)[\p{Mn}&&[\u0300-\u036f\p{InHebrew}\p{InArabic}]]+")


def analyse(text: str) -> list[str]:
    """The terms of a text or a query, in linear time. No term holds white space.

    Stop words are kept, so that "The Who" can be found; ranking decides when they count.
    """
    terms: list[str] = []
    # Left to itself, regex gives up the GIL at each match, and waits 5 ms for it on a busy server.
    for word, run in _TOKEN.findall(_spell_out_not(_fold(text)), concurrent=False):
        if word:
            terms.append(_term(word[:MAX_WORD_LENGTH]))
        elif len(run) == 1:
            terms.append(run)
        else:
            terms += map(operator.add, run, run[1:])
            terms += _WORD_BY_ITSELF.findall(run, concurrent=False)
    return terms


def words_of(text: str) -> list[str]:
    """For names: folded but not stemmed. In unspaced scripts each character is a word."""
    found = _TOKEN.findall(_fold(text), concurrent=False)
    return [each for word, run in found for each in ([word.translate(accent_map)] if word else run)]


def _spell_out_not(text: str) -> str:
    return _CONTRACTED_NOT.sub(" not", text.replace("cannot", "can not"), concurrent=False)


def _fold(text: str) -> str:
    if text.isascii():
        return text.lower()
    text = text.replace("\u2122", " ")  # Normalising would join "TM" to the word before.
    text = _INVISIBLE.sub("", text, concurrent=False)
    text = _EXCESS_MARKS.sub(r"\1", text, concurrent=False)
    text = unicodedata.normalize("NFKD", text).casefold()
    return unicodedata.normalize("NFKC", _ACCENTS.sub("", text, concurrent=False))


@functools.lru_cache(maxsize=32_768)
def _term(word: str) -> str:
    word = word.translate(accent_map)  # For letters that do not decompose, such as ø and ł.
    return stem(word) if word.isascii() and word not in STOP_WORDS else word
