#!/usr/bin/env python3
"""Count the k-mers of the contigs on standard input. The argument is k."""

import sys
from collections import Counter

k = int(sys.argv[1])
counts = Counter()
for contig in map(str.strip, sys.stdin):
    counts.update(contig[start : start + k] for start in range(len(contig) - k + 1))
for kmer, count in sorted(counts.items()):
    print(kmer, count, sep="\t")
