import math
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hailwire.search.analysis import analyse
from hailwire.search.index import Index


def find(query, *texts):
    index = Index()
    for text in texts:
        index.put(text, analyse(text))
    return [text for text, _ in index.search(analyse(query), 10)]


@pytest.mark.parametrize(
    ("query", "text", "other"),
    [
        ("running", "She runs daily", "She walks daily"),
        ("CAFE", "Le café", "Le thé"),
        ("café", "Le cafe\u0301", "Le thé"),
        ("strasse", "Die Straße", "Der Weg"),
        ("lodz", "Łódź", "Kraków"),
        ("istanbul", "İSTANBUL", "Ankara"),
        ("ΕΛΛΑΔΑ", "Ελλάδα", "Αθήνα"),
        ("محمد", "مُحَمَّد", "أحمد"),
        ("file 42", "ﬁle ４２", "folder"),
        ("cooperate", "co\u00adoperate", "operate"),
        ("ada", "Ada’s desk", "Bo’s desk"),
        ("time", "convert_time", "convert_money"),
        ("C++", "I write C++17.", "I write C and C#"),
        ("c#", "I write C#.", "I write C and C++"),
        ("C", "I write C.", "I write C# and C++"),
        ("counter", "counter++", "total++"),
        ("किताब", "मेरी किताब", "कातिब"),
        ("दिल", "मेरा दिल", "मेरी दाल"),
        ("北京", "我下周三要去北京开会", "我住在上海"),
        ("猫", "猫の名前はタマです", "犬の名前はポチです"),
        ("猫", "うちの黒猫です", "うちの黒犬です"),
        ("python", "我喜欢Python编程", "我喜欢Java编程"),
        ("がき", "がきです", "かきです"),
        ("ｺｰﾋｰ", "コーヒーが好き", "ビールが好き"),
        ("서울", "서울에서 만나요", "부산에 가요"),
        ("집", "집에 갑니다", "학교에 갑니다"),
        ("กาแฟ", "ผมชอบกาแฟมาก", "ผมชอบนมมาก"),
        ("🎉", "Shipped🎉", "Shipped"),
        ("not", "I do not eat fish", "I eat fish"),
        ("not", "I don’t eat fish", "I eat fish"),
        ("acme", "Acme™ widgets", "Other widgets"),
        ("the who", "The Who played", "Queen played"),
        ("where is the key", "A key hangs there", "Where is the dog"),
        ('title:"tea AND (milk*', "milk", "coffee"),
    ],
)
def test_a_query_finds_its_text_and_not_a_similar_one(query, text, other):
    assert find(query, text, other) == [text]


def test_adjacent_characters_outrank_scattered_ones():
    assert find("北京", "北京的冬天", "东京的北边") == ["北京的冬天", "东京的北边"]


@pytest.mark.parametrize(
    ("query", "best", "second"),
    [
        ("vitamin A", "vitamin A is low", "vitamin D is low"),
        ("who works in IT", "Ada works in IT", "Bo works in sales"),
        ("what can't I eat", "I cannot eat peanuts", "I can eat shrimp"),
    ],
)
def test_small_words_settle_the_order(query, best, second):
    assert find(query, best, second) == [best, second]


def test_punctuation_finds_nothing():
    assert find('*?"\0', "what? *really*") == []


@pytest.mark.parametrize("unit", ["ay", "\u0301\u0316", "\u0f73", "\uff9e\u0334"])
def test_an_endless_word_becomes_one_short_term(unit):
    word, after = analyse("x" + unit * 500_000 + " tea")

    assert len(word) <= 100
    assert after == "tea"


@given(st.text())
def test_terms_survive_being_stored_with_spaces_between(text):
    terms = analyse(text)

    assert " ".join(terms).encode().decode().split() == terms


def naive_bm25(entries, query):
    scores = {}
    for key, terms in entries.items():
        for term in set(query) & set(terms):
            holders = sum(term in each for each in entries.values())
            rarity = math.log(1 + (len(entries) - holders + 0.5) / (holders + 0.5))
            relative_length = len(terms) * len(entries) / sum(map(len, entries.values()))
            count = terms.count(term)
            weight = count * 1.9 / (count + 0.9 * (0.6 + 0.4 * relative_length))
            scores[key] = scores.get(key, 0) + rarity * weight
    return scores


some_terms = st.lists(st.sampled_from(["ant", "bee", "cat", "dog", "eel"]), max_size=6)


@settings(deadline=None)
@given(
    changes=st.lists(st.tuples(st.sampled_from("uvwxyz"), st.none() | some_terms), min_size=10),
    query=some_terms,
    limit=st.integers(0, 7),
)
def test_scores_match_a_naive_bm25_after_every_change(changes, query, limit):
    index, entries = Index(), {}
    for key, terms in changes:
        if terms is None:
            index.remove(key)
            entries.pop(key, None)
        else:
            index.put(key, terms)
            entries[key] = terms

        expected, found = naive_bm25(entries, query), index.search(query, limit)

        assert len(index) == len(entries)
        best = sorted(expected.values(), reverse=True)[:limit]
        assert [score for _, score in found] == pytest.approx(best)
        assert [expected[key] for key in dict(found)] == pytest.approx(best)


def test_the_last_one_put_wins_a_tie():
    index = Index()
    for key in "abcdb":
        index.put(key, ["tea"])

    assert [key for key, _ in index.search(["tea"], 3)] == ["b", "d", "c"]


@pytest.fixture
def allocated_bytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()


def test_replaced_and_removed_entries_free_their_memory(allocated_bytes):
    index = Index()
    for number in range(5000):
        index.put("kept", [f"word{number}", "tea"])
        index.put(f"gone{number}", [])
        index.remove(f"gone{number}")

    assert allocated_bytes() < 100_000


def test_the_size_estimate_is_near_the_truth(allocated_bytes):
    index = Index()
    for number in range(3000):
        index.put(f"{number:027}", [f"word{number * step % 4001}" for step in range(20)])

    assert index.size_bytes == pytest.approx(allocated_bytes(), rel=0.3)
