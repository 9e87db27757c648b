import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.methods.trace import Step, TraceParser

WORDS = [
    *("Step 1:", "Step 2.", "**Step 3:**", "**Step 4: ", "### step 5", "1. ", "2) ", "Step"),
    *("ANSWER:", "**ANSWER:", "Answer:", "Final answer:", "ANS", "WER:", "**", "*", ":"),
    *("<think>", "</think>", "> ", "Step 2 \N{EN DASH} "),
    *(
        "\n",
        "\n",
        "\n",
        "\r\n",
        " ",
        "42",
        "é",
        "a line that is long enough to be past any heading",
    ),
]


def parse(pieces, whole=True):
    parser = TraceParser()
    found = [each for piece in pieces for each in parser.feed(piece)] + parser.close(whole)
    assert found == parser.steps
    return [step.content for step in parser.steps], parser.answer, parser.trace


@settings(max_examples=400)
@given(st.lists(st.sampled_from(WORDS), max_size=25), st.sets(st.integers(0, 150)), st.booleans())
def test_how_the_text_is_cut_changes_nothing(words, cuts, whole):
    text, ends = "".join(words), [0, *sorted(cuts), None]
    pieces = [text[ends[index] : ends[index + 1]] for index in range(len(ends) - 1)]
    assert parse(pieces, whole) == parse([text], whole) == parse(text, whole)


@pytest.mark.parametrize(
    ("text", "steps", "answer"),
    [
        ("Hm.\nStep 1: a\nmore\n\nStep 2: b\nANSWER: 4\n", ["a\nmore", "b"], "4"),
        (
            "**Step 1: Add**\n1. x\n2. y\n**ANSWER:** **4** it is",
            ["Add\n1. x\n2. y"],
            "**4** it is",
        ),
        ("### Step 1\na\n**ANSWER: 4**", ["a"], "4"),
        ("1. a\n2. b\n7. c\nFinal answer:\nx\n  y", ["a", "b\n7. c"], "x\n  y"),
        (
            "Step 1: Who?\nAnswer: Ada\nStep 2: so\nANSWER: 1815",
            ["Who?\nAnswer: Ada", "so"],
            "1815",
        ),
        ("Step 1: a\nAnswer: 4", ["a"], "4"),
        ("Step 1: a, so ANSWER: 4", ["a, so"], "4"),
        ("ANSWER: do this\nStep 1: mix", [], "do this\nStep 1: mix"),
        ("Step 1: a\nStep 2: b", ["a", "b"], ""),
        ("Step 1 \N{EN DASH} a\n**Step 2**\N{EM DASH}b\nANSWER: 4", ["a", "b"], "4"),
        ("Step 1: a\n**ANSWER: 42**.", ["a"], "42."),
        ("Step 1: a, so **ANSWER: A***", ["a, so"], "A*"),
        ("**ANSWER:** *args", [], "*args"),
        ("ANSWER:\n\\[", [], ""),
        ("<think>\nStep 1: x\nFinal answer: 3\n</think>Step 1: a\nANSWER: 4", ["a"], "4"),
        ("Final answer: 3? No.\n</think>\nStep 1: a\nAnswer: 4", ["a"], "4"),
        ("<think>\nANSWER: 3\n</think>\nNo idea.", [], ""),
        ("<think>\nANSWER: 3", [], ""),
        ("ANSWER: 4 <think>or\n3?\n</think>", [], "4"),
        ("ANSWER: Use the <think> tag.", [], "Use the <think> tag."),
        ("Step 1: a\nANSWER: 3\nStep 2: no\nANSWER: 4", ["a", "no"], "4"),
        ("ANSWER: 3\nStep 1: no\nANSWER: 4", ["no"], "4"),
        ("Step 1: a\nANSWER: 3\nWait, no. ANSWER: 4", ["a"], "4"),
        ("Step 1: a\nANSWER: 4\nStep 2: checked", ["a", "checked"], "4"),
        ("Step 1: a\nANSWER:\nStep 1: mix\nStep 2: bake", ["a"], "Step 1: mix\nStep 2: bake"),
        ("Step 1: a\nANSWER:\nStep 7: bake", ["a"], "Step 7: bake"),
    ],
)
def test_steps_and_answer(text, steps, answer):
    assert parse([text])[:2] == parse(text)[:2] == (steps, answer)


def test_a_cut_off_steps_own_answer_is_not_the_answer():
    assert parse(["Step 1: Who?\nAnswer: Ada"], whole=False)[1] == ""
    assert parse(["Step 1: a\nANSWER: 3\nStep 2: no, it"], whole=False)[1] == ""


def test_each_step_is_found_as_soon_as_it_can_be():
    parser = TraceParser()
    assert parser.feed("Step 1: a\nStep 2") == []
    assert parser.feed(":") == [Step(1, "a")]
    assert parser.feed(" b\nANSWER: 4") == [Step(2, "b")]
    assert parser.feed("2") == parser.close(True) == []
    assert (parser.trace, parser.answer) == ("Step 1: a\nStep 2: b", "42")
