from collections import Counter
from itertools import product

import pytest

from proxy.methods.answers import extract, normalise
from proxy.methods.consistency import still_needed
from proxy.methods.prompts import instructed
from proxy.methods.verifiers import code_of


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("ANSWER: 1\nNo, wait.\nANSWER: 2\nThanks.", "2"),
        ("**ANSWER:** 12\r\n", "12"),
        ("**Final answer: Paris**", "Paris"),
        ("So ANSWER: 7", "7"),
        ("## Answer:\n\n3 * 4", "3 * 4"),
        ("One answer: maybe", None),
        ("ANSWER: 1\nANSWER:", None),
        ("", None),
    ],
)
def test_the_last_answer_line(text, answer):
    assert extract(text) == answer


def test_a_pattern_gives_the_group_of_its_last_match():
    assert extract("12 then 345.", r"\d+") == "345"
    assert extract("(A) or (ü)", r"\((.)\)") == "ü"
    assert extract("none", r"\d*") is None


def test_patterns_that_make_backtracking_explode_end():
    assert extract("a" * 100_000 + "!", r"(a+)+$") is None
    assert extract("a" * 100_000, r"(?:a*b|a)") in ("a", None)


@pytest.mark.parametrize("pattern", ["(", r"(a)\1", "(?=a)", "(a{1000}){1000}", "a" * 501])
def test_bad_patterns(pattern):
    with pytest.raises(ValueError, match=r"^is "):
        extract("a", pattern)


@pytest.mark.parametrize(
    "spellings",
    [
        ["1000.0", "1,000", "1000", "$1,000.00", "1e3", "**1000**.", r"$\boxed{1000}$", "+1000"],
        ["0.5", ".50", "1/2", "\uff10.\uff15"],
        ["-3.0", "\u22123", "-$3"],
        ["0.0", "-0"],
        ["1/3", "2/6"],
        ["new york", ' "New  York". '],
    ],
)
def test_equal_answers(spellings):
    assert {normalise(each) for each in spellings} == {spellings[0]}


@pytest.mark.parametrize(
    ("one", "other"),
    [("1,5", "15"), ("0,500", "500"), ("2²", "22"), ("50%", "50"), (str(2**64), str(2**64 + 1))],
)
def test_different_answers(one, other):
    assert normalise(one) != normalise(other)


def test_stopping_early_never_changes_the_winner():
    saved = 0
    for answers in product(["a", "b", "c", None], repeat=6):
        drawn = 0
        while wave := min(
            still_needed(Counter(filter(None, answers[:drawn])), 6 - drawn), 6 - drawn
        ):
            drawn += wave
        early, full = Counter(filter(None, answers[:drawn])), Counter(filter(None, answers))
        assert [a for a, _ in early.most_common(1)] == [a for a, _ in full.most_common(1)]
        saved += 6 - drawn
    assert saved > 0


def test_code_is_the_longest_fenced_block():
    text = "Here:\n  ```python\n  def f():\n      return 1\n  ```\nUse:\n```\nf()\n```"
    assert code_of(text) == "def f():\n    return 1\n"
    assert code_of("````md\n```\nx\n```\n````") == "```\nx\n```\n"
    assert code_of("x = 1") == "x = 1"


def test_instructions_join_the_callers_system_message():
    user = {"role": "user", "content": "Hi"}
    body = {"messages": [{"role": "system", "content": "Be kind."}, user]}
    assert instructed(body, "Think.")["messages"] == [
        {"role": "system", "content": "Be kind.\n\nThink."},
        user,
    ]
    assert body["messages"][0]["content"] == "Be kind."
