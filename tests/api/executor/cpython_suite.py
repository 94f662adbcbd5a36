"""Run some of CPython's own tests of executors on mulligan's: cpython_suite.py DIRECTORY CLASS...

DIRECTORY holds CPython's test_concurrent_futures.py. Each CLASS is one of its mixins that apply to any executor.
"""

import sys
import unittest
from importlib import import_module

import mulligan

_PRINTS = "it wants the call's print on the program's output, and a job's output goes to its log"
EXCLUDED = {"test_interpreter_shutdown": _PRINTS, "test_hang_gh83386": _PRINTS}
# Some tests start a new interpreter, and import the class by its name from concurrent.futures.
PRELUDE = "import concurrent.futures, mulligan; concurrent.futures.Executor = mulligan.Executor\n"


def main(directory, *class_names):
    sys.path.insert(0, directory)
    cpython = import_module("test_concurrent_futures")
    run_python = cpython.assert_python_ok
    cpython.assert_python_ok = lambda flag, code: run_python(flag, PRELUDE + code)
    # The tests time how soon a call that raises is seen to, which leaves no room for a retry.
    members = {"executor_type": mulligan.Executor, "executor_kwargs": {"retry": 0}}
    suite = unittest.TestSuite()
    for name in class_names:
        case = type(name, (cpython.ExecutorMixin, getattr(cpython, name), cpython.BaseTestCase), members)
        suite.addTests(case(test) for test in unittest.TestLoader().getTestCaseNames(case) if test not in EXCLUDED)
    result = unittest.TextTestRunner().run(suite)
    print(result.testsRun - len(result.skipped))
    return not result.wasSuccessful()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
