#!/usr/bin/env python3
"""Add up the counts of the pieces, in a table with a row for each k-mer and a column for each sample."""

import sys
from collections import Counter, defaultdict
from pathlib import Path

totals = defaultdict(Counter)
for path in map(Path, sys.argv[1:]):
    for line in path.read_text().splitlines():
        kmer, count = line.split("\t")
        totals[path.parent.name][kmer] += int(count)

samples = sorted(totals)
print("kmer", *samples, sep="\t")
for kmer in sorted(set().union(*totals.values())):
    print(kmer, *(totals[sample][kmer] for sample in samples), sep="\t")
