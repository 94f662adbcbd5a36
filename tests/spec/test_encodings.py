"""Whatever a file's encoding, its text is either read rightly or refused with the fix."""

import json
import random

import pytest

from mulligan.backends.registry import InstalledBackends
from mulligan.model.jobs import PlanSource
from mulligan.spec.files import decode
from mulligan.spec.plans import load_plan

ASCII = ["a", "liver", "s_01", "data/x.fq.gz", "1e5", "{x}", "$HOME", "a|b", "--k=v", "#1", "<>&;", "coding:latin1"]
WESTERN = ["café", "Zürich", "niño", "Größe", "µm", "5°C", "Ångström", "£20", "“quoted”", "École", "±2", "é"]
RUSSIAN = ["Жизнь", "Москва", "образец", "да"]
JAPANESE = ["日本語", "東京", "サンプル", "あ"]
ODD = ["🎲", "👩\u200d🔬", "样本", "한국어", "αβγ", "→", "…", "§¶", "ﬁ", "שלום", "─┼─", "e\u0301", "a\xa0b", "Ã©"]
SAMPLES = 200


def samples(words):
    """Yield short and long tables and jobs files, in which anything from one cell to all of them has these words."""
    chance = random.Random(0)
    for _ in range(SAMPLES):
        share = chance.choice([0, 0.02, 0.3, 1])
        cells = [chance.choice(words if chance.random() < share else ASCII) for _ in range(chance.choice([0, 2, 300]))]
        cells.insert(chance.randint(0, len(cells)), chance.choice(words))
        top, line = chance.choice(
            [
                ("id\n", "{cell}\n"),
                ("#,a\n", "{number},{cell}\n"),
                ('"id";"a"\n', '{number};"{cell}"\n'),
                ("jobs:\n", "  j{number}: {{run: [echo, {text}]}}\n"),
                ("", '{{"id": {number}, "a": [{text}]}}\n'),
            ]
        )
        yield top + "".join(
            line.format(number=number, cell=cell, text=json.dumps(cell, ensure_ascii=False))
            for number, cell in enumerate(cells)
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("words", [WESTERN, RUSSIAN + JAPANESE + ODD], ids=["western", "other"])
def test_unicode_is_always_read_rightly(encoding, words):
    for text in samples(words):
        assert decode(text.encode(encoding), "t.csv") == text


@pytest.mark.parametrize(
    ("encoding", "words"), [("cp1252", WESTERN), ("mac_roman", WESTERN), ("cp1251", RUSSIAN), ("shift_jis", JAPANESE)]
)
def test_an_older_encoding_is_refused_at_its_first_line_that_is_not_ascii(refusal, encoding, words):
    for text in samples(words):
        line = next(number for number, line in enumerate(text.split("\n"), 1) if not line.isascii())
        message = refusal(decode, text.encode(encoding), "t.csv")
        assert message.startswith(f"t.csv:{line}: ")
        assert "Save the file as UTF-8" in message


def test_an_sbatch_script_may_be_in_any_encoding_except_in_its_options(project, refusal):
    def load(text):
        project.write("job.sh", text.encode("cp1252"))
        return load_plan(PlanSource(str(project.path), "job.sh"), InstalledBackends())

    assert load("#!/bin/bash\n# café\n#SBATCH -c 2 # thé\necho café\n").jobs[0].resources.cpus == 2
    message = refusal(load, "#!/bin/bash\n#SBATCH -o café.out\n")
    assert message.startswith("job.sh:2: ")
    assert "Save the script as UTF-8" in message
