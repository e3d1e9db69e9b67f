"""What every command does, whatever its job."""

import os
import subprocess
import sys
import tomllib

import pytest

from glmpatch.cli import main
from glmpatch.host.exits import exit_code_of
from support.launching import ROOT, environment, run

GLMPATCH = [sys.executable, "-m", "glmpatch"]


def test_the_version_is_the_packages(capsys):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"glmpatch {version}\n"


def test_a_reader_that_has_left_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run(
            [*GLMPATCH, "status"], env=environment(), stdout=pipe, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr) == (141, b"")


def test_text_that_the_locale_lacks_is_escaped():
    done = run([*GLMPATCH, "audit", "模型"], PYTHONIOENCODING="ascii")
    assert (done.returncode, done.stderr) == (1, "")
    assert r"\u6a21\u578b is not a folder" in done.stdout


def test_a_path_that_the_system_refuses_is_named(capsys):
    assert exit_code_of(lambda: os.stat("x" * 5000)) == 1
    assert capsys.readouterr().err == f"glmpatch: cannot use {'x' * 300}...: File name too long\n"
