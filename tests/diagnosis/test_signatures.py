"""The signature files, and the language that they are written in."""

import random
from pathlib import Path

import pytest

from mulligan.diagnosis import diagnose, phrases
from mulligan.diagnosis.lines import split_lines
from mulligan.diagnosis.matching import Kind, find_matches, lines_to_search, load_signatures, split_entries
from mulligan.model.evidence import LOG_END_BYTES, Evidence

EXAMPLES = [
    pytest.param(signature, example.replace("\\n", "\n").replace("\\t", "\t"), id=f"{signature.name}-{number}")
    for signature in load_signatures()
    for number, example in enumerate(split_entries(signature.examples))
]


@pytest.mark.parametrize(("signature", "example"), EXAMPLES)
def test_an_example_shows_its_signature(signature, example):
    lines = split_lines(example)
    assert signature in [found[0].signature for found in find_matches(lines, lines_to_search(lines)).values()]
    if signature.kind is not Kind.HARMLESS:
        assert diagnose(Evidence(exit_code=1, log=example)).cause is signature.cause


def test_every_signature_has_an_example_and_its_own_name():
    assert all(split_entries(signature.examples) for signature in load_signatures())
    assert len({signature.name for signature in load_signatures()}) == len(load_signatures())


def test_every_phrase_is_well_formed():
    for signature in load_signatures():
        fields = (signature.match, signature.also, signature.near, signature.unless, signature.unless_after)
        for phrase in split_entries("\n".join(fields)):
            assert phrase == phrase.lower().strip()
            assert not set(phrase) & set("\\.[]{}+_/:'"), phrase
            assert phrases.find(phrase, "", "") is None, phrase
            phrases.required_words(phrase)


PHRASES = """
out of memory              OutOfMemoryError             no memory
out of memory              CUDA_ERROR_OUT_OF_MEMORY     layout of memory
reason oom                 Reason:         OOM          reason room
error 28                   error 28                     error 280
(exceed|exceeded|(a|b) c)  exceeded                     exceeds
node (~)? died             node a-1 died                nodejs died
code -9                    code: -9                     code 9
<cannot> open * file       couldn't open the big file   file: cannot open
^killed$                   12:00:01 Killed              killed a bug
"""


@pytest.mark.parametrize("row", split_entries(PHRASES))
def test_the_phrase_language(row):
    phrase = row[:27].strip()
    matching = row[27:56].strip()
    other = row[56:]
    assert phrases.could_match(phrase, matching.lower())
    assert phrases.find(phrase, matching, matching.lower())
    assert not phrases.find(phrase, other, other.lower())


@pytest.mark.parametrize("path", sorted((Path(__file__).parent / "messages").glob("*.txt")), ids=lambda path: path.stem)
def test_other_wordings_of_each_cause(path):
    """A line is an exit status, or `-`, and a log. They are model-written, and were used to tune the signatures."""
    wrong = []
    for line in split_entries(path.read_text(encoding="utf-8")):
        status, _, log = line.replace("\\n", "\n").replace("\\t", "\t").partition(" ")
        cause = diagnose(Evidence(exit_code=None if status == "-" else int(status), log=log)).cause
        if cause != path.stem and (path.stem, cause) != ("error", "unknown"):
            wrong.append((cause, line))
    assert not wrong


@pytest.mark.parametrize(
    "noise",
    ["\x1b[31m", "\x1b]0;title\x07", "\x1b]52;c;aGk=", "\x9b2J", "\x1bc", "\x07\x08\x00", "\u202e", "\udcff", "\u0130"],
    ids=ascii,
)
def test_the_evidence_is_safe_to_print(noise):
    found = diagnose(Evidence(exit_code=1, log=f"{noise}\nError: {noise}it broke{noise}\r\n"))
    assert found.evidence.isprintable()


def test_the_evidence_is_the_telling_part_of_a_long_line():
    found = diagnose(Evidence(exit_code=1, log="word " * 9000 + "No space left on device" + " word" * 9000))
    assert "No space left on device" in found.evidence
    assert len(found.evidence) <= 200


def test_only_the_end_of_a_log_is_read():
    assert diagnose(Evidence(exit_code=1, log="MemoryError\n" + "x\n" * LOG_END_BYTES)).cause == "unknown"


def test_any_text_gets_a_diagnosis():
    chance = random.Random(0)
    pieces = " ".join(signature.examples for signature in load_signatures()).split(" ")
    pieces += ["\n", "\r", "\x1b[", '{"', "\udc80", "\t", "9" * 400, "alloc 1e99", ":\n"] * 40
    for _ in range(300):
        log = " ".join(chance.choices(pieces, k=chance.randrange(60)))
        found = diagnose(Evidence(exit_code=chance.choice([1, 134, 137, 143, None]), log=log), own_values=["(", ""])
        assert found.evidence.isprintable()
        assert found.evidence
        assert found.advice
