"""Each limit, tried on files and sockets that the test makes."""

import socket

import pytest

from moerl.config.task import SandboxConfig
from moerl.errors import InputError
from moerl.isolation.sandbox import OUTPUT_BYTES, Sandbox


def test_the_hosts_files_network_and_environment_are_out_of_reach(bubblewrap, tmp_path, monkeypatch):
    monkeypatch.setenv("MOERL_SECRET", "x")
    (tmp_path / "secret").write_text("x")
    unsafe = Sandbox(SandboxConfig(kind="unsafe"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        for code in (
            f"open('{tmp_path}/secret').read()",
            f"open('{__file__}').read()",
            f"import socket; socket.create_connection({server.getsockname()}, 5)",
            "open('new', 'w')",
        ):
            assert (unsafe.run(code, "", 30).status, bubblewrap.run(code, "", 30).status) == (0, 1), code
    assert "MOERL_SECRET" not in bubblewrap.run("import os; print(os.environ)", "", 30).stdout


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("bytearray(2**30)", "MemoryError"),
        ("import os; os.fork()", "PermissionError"),
        ("import subprocess, sys; subprocess.run([sys.executable, '-V'])", "PermissionError"),
        ("open('/dev/shm/big', 'w')", "Read-only"),
        ("while True: print('x' * 999)", "File too large"),
    ],
)
def test_memory_processes_and_output_are_limited(bubblewrap, code, error):
    outcome = bubblewrap.run(code, "", 30)
    assert outcome.status and error in outcome.stderr and len(outcome.stdout) <= OUTPUT_BYTES


def test_the_standard_library_works(bubblewrap):
    code = "import decimal, hashlib, random, sqlite3, zlib; print(input(), zlib.crc32(b''))"
    assert bubblewrap.run(code, "é", 30).stdout == "é 0\n"


@pytest.mark.parametrize("script", [None, "#!/bin/sh\necho 'No permissions to create a namespace' >&2; exit 1"])
def test_without_a_working_bubblewrap_only_the_named_weaker_mode_runs(tmp_path, monkeypatch, script):
    monkeypatch.setenv("PATH", str(tmp_path))
    if script:
        (tmp_path / "bwrap").write_text(script)
        (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(InputError, match=("No permissions" if script else "not installed") + ".*sandbox.kind=unsafe"):
        Sandbox(SandboxConfig())
    assert Sandbox(SandboxConfig(kind="unsafe")).run("print(1)", "", 30).stdout == "1\n"
