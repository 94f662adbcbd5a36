"""Secrets are masked in whatever leaves a log, and nothing else is."""

import json
import time
from pathlib import Path

import pytest

from mulligan.diagnosis import diagnose
from mulligan.model.evidence import Cause, Evidence, Verdict
from mulligan.model.retry import Rule
from mulligan.model.text import mask, mask_part

SECRET = "Zq8vXw3Kp7Lm2Rt9Yb4N"


@pytest.mark.parametrize(
    "form",
    [
        "could not connect to postgres://app:§@db/x",
        "redis://:§@cache:6379/0 and amqp://me@corp.example:§@mq",
        "fatal: unable to access 'https://§@git.example/a.git/'",
        "app:§@tcp(db:3306)/x",
        "curl -u me:§ https://a.example",
        "Authorization: Bearer §",
        "{'Authorization': 'Basic §', 'Accept': 'json'}",
        "authorization: token §",
        "Authorization: §",
        "sent bearer § twice",
        "Cookie: session=§",
        "403 for https://b.example/o?X-Amz-Expires=60&X-Amz-Signature=§&x=1",
        "https://b.example/o?sv=2024&sig=§ failed",
        "url: /o?X-Goog-Signature=§ (Caused by x)",
        "/v1?access_token=§&page=2",
        "host=db password=§ dbname=x",
        "Server=db;Uid=me;Pwd=§;Encrypt=yes",
        "AccountName=a;AccountKey=§;EndpointSuffix=b",
        "+ PGPASSWORD=§ psql",
        "export AWS_SECRET_ACCESS_KEY='§'",
        "connect(user='me', password='§', port=5)",
        "Login(password=§)",
        '{"user":"me","apiKey":"§","n":1}',
        r'{"msg": "{\"client_secret\": \"§\"}"}',
        "password: §",
        "DB_PW=§ BW_SESSION=§",
        "-----BEGIN OPENSSH PRIVATE KEY-----\n§\n-----END OPENSSH PRIVATE KEY-----\nLoad key: invalid format",
        "mysql -u root -p§ db",
        "<password>§</password>",
        "sig=§&se=1",
        "X-Api-Key: §",
        "-Dspark.db.password=§ -Dx=1",
        "tool --token § --verbose",
        "Command '['tool', '--password', '§']' failed",
        "cannot log in: db: password=§",
    ],
)
def test_a_secret_is_known_by_its_form(form):
    masked = form.replace("§", "***")
    assert mask(form.replace("§", SECRET)) == masked
    assert mask(masked) == masked


def test_a_private_key_is_masked_in_a_part_that_has_only_some_of_its_lines():
    log = "-----BEGIN RSA PRIVATE KEY-----\n" + f"#5 0.3 {SECRET}\n" * 30 + "-----END RSA PRIVATE KEY-----\nfailed"
    middle = log.index(SECRET, len(log) // 2)
    assert mask_part(log, middle, len(log)) == "***\n-----END RSA PRIVATE KEY-----\nfailed"
    assert mask_part(log, middle, middle + len(SECRET)) == "***"


@pytest.mark.parametrize("password", ["PW", "p@ss/w:rd#1", "12345", "a&b;c,d", "it's", "letmein"])
@pytest.mark.parametrize("form", ["postgres://app:§@db/x", "password=§ user=me", "password: §", '"password": "§"'])
def test_an_awkward_password_is_masked_whole(form, password):
    assert mask(form.replace("§", password)) == form.replace("§", "***")


@pytest.mark.parametrize(
    "text",
    [
        'FATAL: password authentication failed for user "app"',
        "cannot read the secret: permission denied",
        "could not read Password: terminal prompts disabled",
        "invalid token: expired",
        "expected -----BEGIN PRIVATE KEY----- at the top\nof key.pem",
        "SyntaxError: Unexpected token: '}'",
        "KeyError: 'api_key'",
        "pass=3 fail=0 num_token=512 sig=9",
        "Bearer token is missing, and Basic authentication is off",
        "http://registry:5000/@scope/name ssh://git@host:22/a docker://ubuntu:24.04@sha256:ab12",
        "max_tokens=4096 sort_key=name primary_key=True password=None key=value PWD=/home/me",
        "docker run -u 1000:1000 --password-stdin --token --verbose",
        "ssh_key=/home/me/.ssh/id_rsa TOKEN_FILE=/run/token Token::parse",
    ],
)
def test_other_text_is_left_alone(text):
    assert mask(text) == text


def test_a_secret_may_look_like_a_word():
    assert mask("Bearer opensesame or password: letmein was refused") == "Bearer *** or password: *** was refused"


def test_the_messages_that_diagnosis_is_tested_on_are_left_alone():
    lines = [line for path in (Path(__file__).parent / "messages").iterdir() for line in path.read_text().splitlines()]
    assert [line for line in lines if mask(line) != line] == []


@pytest.mark.parametrize(
    "name", ["API_TOKEN", "APP_SECRET", "PGPASSWORD", "DB_PASSWORD_2", "STRIPE_KEY", "token", "MYSQL_PWD", "DB_PASS"]
)
def test_the_value_of_a_secret_variable_is_masked(name):
    assert mask(f"refused x{SECRET}y", {"HOME": "refused"}, {name: SECRET}) == "refused x***y"


def test_a_value_is_found_however_it_is_printed():
    variables = {"A_SECRET": 'p@ss "w\\ord', "TLS_KEY": "first line\nsecond line\n", "URL": "db://me:hunter2@host"}
    text = f"p%40ss%20%22w%5Cord {json.dumps(variables['A_SECRET'])} second line, hunter2, hunter22"
    assert mask(text, variables) == '*** "***" ***, ***, hunter22'


def test_harmless_values_garble_nothing():
    text = "1 error in /work/a: name is not true at line 4096 of a test"
    variables = {"USE_TOKEN": "1", "SORT_KEY": "name", "ASK_PASSWORD": "true", "PWD": "/work/a", "CACHE_KEY": "4096"}
    assert mask(text, variables | {"A_SECRET": "", "B_TOKEN": "a", "TOKEN_DIR": "/work/a"}) == text


@pytest.mark.parametrize(
    "unit",
    [
        "a",
        " ",
        "://a:",
        "://",
        ":",
        "@",
        "password=",
        'token="',
        "token: a",
        "--token ",
        "-u ",
        "eyJ",
        "\\",
        "a.",
        "mysql ",
    ],
)
@pytest.mark.parametrize("start", ["", "x://u:", "password=", "Bearer ", "password: "])
def test_masking_takes_linear_time(start, unit):
    began = time.process_time()
    mask(start + unit * (50_000 // len(unit)), {"A_TOKEN": "aaaa"})
    assert time.process_time() - began < 1


@pytest.mark.parametrize("secret", [SECRET * 8, f"db://me:{SECRET * 8}@host"])
def test_no_cut_leaves_a_part_of_a_secret(secret):
    variables = [] if "@" in secret else [{"API_TOKEN": secret}]
    rules = [Rule(Cause.NODE, log="refused")]
    for padding in [*range(0, 300, 40), *range(1100, 2100, 40)]:
        filler = ("so " * padding)[:padding]
        for text in f"{filler} {secret} Connection refused", f"Error: refused {filler} {secret}":
            found = [
                diagnose(Evidence(1, log=text), environments=variables),
                diagnose(Evidence(1, log=text), rules, environments=variables),
                diagnose(Evidence(1, verdict=Verdict(Cause.CONFIG, text, text)), environments=variables),
            ]
            assert not any(SECRET[at : at + 4] in repr(found) for at in range(len(SECRET) - 3)), found
            assert "refused" in found[0].evidence


def test_rules_and_signatures_read_the_log_as_it_was_written():
    evidence = Evidence(1, log="db://me:old-one@host: \x1b[1mConnection\x1b[0m refused")
    ruled = diagnose(evidence, [Rule(Cause.CONFIG, log="me:old-one@")])
    assert (ruled.cause, ruled.evidence) == ("config", "db://me:***@host: Connection refused")
    read = diagnose(evidence, environments=[{"PASSWORD": "Connection refused"}])
    assert (read.cause, read.evidence) == ("transient", "db://me:***@host: ***")


def test_a_fingerprint_says_nothing_of_a_secret():
    marks = {diagnose(Evidence(1, log=f"Error: bad db://me:{word}@host")).fingerprint for word in ("horse", "staple")}
    assert len(marks) == 1
