"""A stream is rewound also where an argument only holds it."""

import argparse
import io
import types
import urllib.request

import pytest

import mulligan


@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (lambda stream: urllib.request.Request("http://localhost/", data=stream), lambda it: it.data.read()),
        (lambda stream: argparse.Namespace(input=stream), lambda it: it.input.read()),
        (lambda stream: types.SimpleNamespace(input=stream), lambda it: it.input.read()),
        (lambda stream: stream.read, lambda it: it()),
    ],
)
def test_the_retry_reads_it_again(hold, read):
    sent = []

    @mulligan.retry
    def upload(argument):
        sent.append(read(argument))
        if len(sent) == 1:
            raise ConnectionResetError

    with mulligan.no_waits():
        upload(hold(io.BytesIO(b"payload")))
    assert sent == [b"payload", b"payload"]
