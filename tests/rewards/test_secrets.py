"""No secret in an exception reaches a fault, a message or a log. Every secret here is made up."""

import pytest

from moerl.config.redaction import redact
from moerl.errors import InputError
from moerl.isolation.pool import WorkerPool
from moerl.objectives.policy import UserLoss
from tests.support.scripted import first_output

SECRET = "s3cr3t/value+0451"
RAISE = "raise ValueError(os.environ['JUDGE_API_KEY'])"


@pytest.fixture(autouse=True)
def secrets(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", SECRET)
    monkeypatch.setenv("JUDGE", "s3cr3t-under-any-name")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:s3cr3t%21word@db.example/scores")
    monkeypatch.setenv("DB_PASSWORD", "s3cr3t")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"bad key {SECRET}, or s3cr3t%2Fvalue%2B0451", "bad key [$JUDGE_API_KEY], or [$JUDGE_API_KEY]"),
        ("s3cr3t-under-any-name s3cr3t!word s3cr3t", "[$JUDGE] [$DATABASE_URL] [$DB_PASSWORD]"),
        ("https://me:p@ss/w@judge.example/v1 failed", "https://***@judge.example/v1 failed"),
        ("redis://:hidden@cache.example:6379", "redis://***@cache.example:6379"),
        ("with url: /v1?key=hidden&sig=a%2B (Caused by", "with url: /v1?key=***&sig=*** (Caused by"),
        ("https://hooks.example/services/T01/aB3dE5fG7hJ9kL1mN3pQ5rS7", "https://hooks.example/services/T01/***"),
        (
            "{'Authorization': 'Bearer hidden.jwt-1', 'x-api-key': 'k'}",
            "{'Authorization': 'Bearer ***', 'x-api-key': '***'}",
        ),
        ("File \"/home/me/run-20250101-120000-seed1/a.py\": KeyError: 'token' at https://judge.example/v1", None),
    ],
    ids=lambda _: "",  # pytest puts a test's id in the environment
)
def test_secrets_go_and_the_rest_stays(text, expected):
    assert redact(text) == (expected or text)


@pytest.mark.parametrize(
    "value",
    [
        '{"t":"FAKE/0123456789"}',
        '{"judge": {"all": ["x", "FAKE\\/0123456789"]}}',
        '{"header": "Key FAKE/0123456789"}',
        "{'t': 'FAKE/0123456789'}",
        "region=eu,t=FAKE/0123456789;n=1",
        "me:FAKE/0123456789",
        "/bin/judge --t FAKE/0123456789",
    ],
)
def test_a_part_of_a_variable_goes_too(monkeypatch, value):
    monkeypatch.setenv("JUDGE_CONFIG", value)
    assert redact("the judge in region eu refused FAKE/0123456789") == "the judge in region eu refused [$JUDGE_CONFIG]"


def test_a_rewards_faults_and_output_hold_none(grade, user_file, capfd):
    bodies = [
        RAISE,
        "return {'error': 'x' * 60 + os.environ['JUDGE_API_KEY']}",  # the message cuts it in two
        "sys.stderr.buffer.write(os.environ['JUDGE_API_KEY'].encode() + b'\\n')\n"
        "raise OSError('https://me:' + 'pw_s3cr3t@judge.example')",
        f"try: {RAISE}\nexcept ValueError: logging.exception('the judge failed'); raise KeyboardInterrupt",
    ]
    code = "import logging, os, sys\n"
    for number, body in enumerate(bodies):
        code += f"def case{number}():\n    " + body.replace("\n", "\n    ") + "\n"
    function = user_file(code + "def f(solution_str): return globals()['case' + solution_str]()")
    with WorkerPool(1, seconds=60) as workers:
        faults = [graded.fault for graded in grade(function, list("0123"), workers=workers)]
        with pytest.raises(InputError) as refusal:
            grade(user_file(f"import os\n{RAISE}\nf = g = 1")[:-1] + "g", ["a"], workers=workers)
    printed = capfd.readouterr().err
    assert all(faults) and all("[$JUDGE_API_KEY]" in text for text in (faults[0], printed, str(refusal.value)))
    assert "s3cr3t" not in f"{faults} {printed} {refusal.value}"


def test_an_environment_does_not_pass_one_to_the_model(user_file, tiny_model, tmp_path):
    function = user_file("import os\nf = lambda: f\"Error: {os.environ['JUDGE_API_KEY']} at https://a.example/?q=1\"")
    with WorkerPool(1, seconds=60) as workers:
        output = first_output(tiny_model(), tmp_path, workers, "?", name=function)
    assert output == "Error: [$JUDGE_API_KEY] at https://a.example/?q=1"


@pytest.mark.parametrize("body", ["fail(0)", "logprobs.register_hook(fail); return logprobs"])
def test_the_errors_of_a_loss_hold_none(user_file, body):
    with pytest.raises(InputError, match=r"ValueError: \[\$JUDGE_API_KEY\]"):
        UserLoss(user_file(f"import os\ndef fail(_): {RAISE}\ndef f(logprobs): {body}")).dry_run()
