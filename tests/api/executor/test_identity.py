"""Which calls a named Executor takes for the same. Each program is a new process, with its own order of sets."""

import json
from textwrap import dedent

import pytest

from support.programs import run_program

pytestmark = pytest.mark.slow

# Each case defines `f` and `x`, and has an edit that changes what `f(x)` gives.
CASES = {
    "body": ("f = lambda x: x + 1", "+ 1", "+ 2"),
    "operator": ("f = lambda x: x + 1", "+", "-"),
    "default": ("def f(x, y=1, *, z=2): return y", "y=1", "y=3"),
    "keyword default": ("def f(x, *, z=2): return z", "z=2", "z=3"),
    "global": ("RATE = 1\ndef f(x): return RATE", "= 1", "= 1.0"),
    "global in a nested function": ("RATE = 1\ndef f(x): return [RATE for _ in x]", "= 1", "= 2"),
    "closure": ("f = (lambda k: lambda x: k)(1)", "(1)", "(True)"),
    "helper": ("def g(): return 1\ndef f(x): return g()", "return 1", "return 2"),
    "cached helper": ("@functools.cache\ndef g(): return 1\ndef f(x): return g()", "return 1", "return 2"),
    "attribute": ("def f(x): return f.k\nf.k = 1", "= 1", "= 2"),
    "partial": ("f = functools.partial(pow, 2)", "2", "3"),
    "method": ("class C:\n  def m(self, x): return 1\nf = C().m", "return 1", "return 2"),
    "base class": ("class B: k = 1\nclass C(B): pass\nx = C()", "k = 1", "k = 2"),
    "dataclass": ("@dataclasses.dataclass(frozen=True)\nclass C: k: str\nx = {C('a'), C('b'), C('c')}", "'c'", "'d'"),
    "enum": ("x = enum.Enum('E', {'A': 1, 'B': 2}).A", "1", "3"),
    "set": ("x = [{'ab', 'cd', 'ef', 'gh', ('i', frozenset('jklm'))}]", "jklm", "jklx"),
    "set constant": ("f = lambda x: x in {'ab', 'cd', 'ef', 'gh'}", "gh", "xy"),
    "kind of set": ("x = set('ab')", "set", "frozenset"),
    "cycle through a set": (
        "class N: pass\nx, y, z = N(), N(), N()\ny.k, z.k = 'a', 'b'\nx.to, y.to, z.to = {y, z}, {x, z}, {x}",
        "'b'",
        "'c'",
    ),
    "order of a dict": ("x = dict(a=1, b=1)", "a=1, b=1", "b=1, a=1"),
    "aliasing": ("y = []; x = [y, y]", "[y, y]", "[y, []]"),
}
PROGRAM = """
    import json, sys
    from mulligan.api.executor.pickling import pickle_call
    found = {}
    for name, source in json.load(open("cases.json")).items():
        scope = {"__name__": "__main__", "__file__": sys.argv[1]}
        start = "\\n" * len(sys.argv[1]) + "import dataclasses, enum, functools\\nf, x = repr, 1\\n"
        exec(compile(start + source, sys.argv[1], "exec"), scope)
        found[name], again = (pickle_call(scope["f"], (scope["x"],), {}, True).identity for _ in range(2))
        assert found[name] == again, name
    print(json.dumps(found))
"""


def identities(project, sources, seed):
    project.write("cases.json", json.dumps(sources))
    project.env["PYTHONHASHSEED"] = str(seed)
    return json.loads(run_program(project, "-c", dedent(PROGRAM), "cell" * seed))


def test_a_call_is_the_same_in_any_process_file_or_line_and_another_after_any_edit(project):
    sources = {name: source for name, (source, _, _) in CASES.items()}
    first = identities(project, sources, seed=1)
    assert identities(project, sources, seed=2) == first
    edited = identities(project, {name: source.replace(old, new) for name, (source, old, new) in CASES.items()}, seed=1)
    assert [name for name in CASES if edited[name] == first[name]] == []
