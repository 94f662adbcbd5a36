"""Working out why an attempt failed: evidence goes in, and a diagnosis comes out.

Start with `classify`, which ranks the kinds of evidence, and tries the user's `rules` first. A log is read in steps:

    lines              splits it, and tells what kind each line is: a warning, progress, an exception...
    noise              tells which lines successful jobs print too
    matching           finds the signatures in each line. They are written in the language of `phrases`
    false_positives    rejects text that mentions a failure without reporting one
    findings           weighs each line that reports trouble
    runs               sets aside the earlier runs in a file that was appended to
    cascades           chooses the finding that explains the others
    root_cause         runs these steps, and quotes the line
    fingerprints       names the failure, so that alike ones can be grouped

docs/internals/diagnosis.md explains the method, and how well it does.
"""

from mulligan.diagnosis.classify import diagnose

__all__ = ["diagnose"]
