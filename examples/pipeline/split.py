#!/usr/bin/env python3
"""Cut a FASTA file at its gaps, and write the contigs to DIRECTORY/NAME.001 and so on, a few to a file."""

import re
import sys
from itertools import groupby
from pathlib import Path

CONTIGS_PER_PIECE = 2


def contigs(genome):
    with open(genome) as file:
        for is_header, lines in groupby(file, key=lambda line: line.startswith(">")):
            if not is_header:
                sequence = "".join(line.strip() for line in lines)
                if wrong := re.search("[^ACGTN]", sequence):
                    sys.exit(f"{genome} is corrupt: {wrong[0]!r} is not a base")
                yield from re.findall("[ACGT]+", sequence)


def split(genome, directory):
    directory.mkdir()
    for number, contig in enumerate(contigs(genome)):
        with open(directory / f"{directory.name}.{number // CONTIGS_PER_PIECE + 1:03}", "a") as piece:
            print(contig, file=piece)


if __name__ == "__main__":
    split(sys.argv[1], Path(sys.argv[2]))
