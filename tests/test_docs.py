"""The manual's commands as dry runs, and its links."""

import argparse
import ast
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from glmpatch.serving.settings_file import SettingsFile
from support.launching import ROOT, run, write_model

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = "/models/GLM-5.2-NVFP4"
NOT_OURS = {".", "cd", "cp", "docker", "git", "hf", "kubectl", "pip", "vllm"}


def commands():
    for page in PAGES:
        for block in re.findall(r"(?ms)^```sh\n(.*?)^```", page.read_text()):
            for line in re.split(r"\n| && ", block.replace("\\\n", " ")):
                words = shlex.split(line, comments=True)
                variables = {}
                while words and re.match(r"[A-Z_]+=", words[0]):
                    variables.update([words.pop(0).split("=", 1)])
                if words and words[0] not in NOT_OURS:
                    yield pytest.param(words, variables, id=f"{page.stem}: {shlex.join(words)}")


class Parsed(BaseException):
    """Stops a command once its parser has taken the arguments."""


def parse_only(words, monkeypatch):
    parse, open_parsers = argparse.ArgumentParser.parse_known_args, []

    def parse_and_stop(parser, *args, **kwargs):
        open_parsers.append(parser)
        found = parse(parser, *args, **kwargs)
        open_parsers.pop()
        if open_parsers:  # a subcommand's
            return found
        raise Parsed(found[1])

    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", parse_and_stop)
    monkeypatch.chdir(ROOT)
    as_module = words[0] == "-m"
    program, *arguments = words[as_module:]
    monkeypatch.setattr(sys, "argv", [program, *arguments])
    with pytest.raises(Parsed) as stop:
        (runpy.run_module if as_module else runpy.run_path)(program, run_name="__main__")
    # The doctor passes on to vLLM what it does not know.
    assert not stop.value.args[0] or arguments[0] == "doctor"


def check_modal(words, monkeypatch):
    """By the source, since Modal's own command line would connect."""
    script, _, name = next(word for word in words if ".py" in word).partition("::")
    tree = ast.parse((ROOT / script).read_bytes())
    if words[0] == "run":
        (function,) = (node for node in tree.body if getattr(node, "name", "") == (name or "main"))
        if function.args.vararg:  # They go to the script that its docstring names.
            parse_only([ast.get_docstring(function).split()[1], *words[2:]], monkeypatch)
            return
        options = [word.removeprefix("--").removeprefix("no-") for word in words if "--" in word]
        assert {each.replace("-", "_") for each in options} <= {a.arg for a in function.args.args}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_model(tmp_path_factory.mktemp("docs") / "model"))


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(("words", "variables"), list(commands()))
def test_a_command_is_taken_as_it_is_written(words, variables, model, monkeypatch, tmp_path):
    words = [word.replace(MODEL, model) for word in words]
    variables = {name: value.replace(MODEL, model) for name, value in variables.items()}
    if "--settings" in words:  # which an earlier command has written
        settings = tmp_path / "settings.json"
        SettingsFile().save(settings)
        words[words.index("--settings") + 1] = str(settings)
    match words:
        case ["bash", "submission/launch_server.sh", *rest] | ["glmpatch", "serve", *rest]:
            program = [sys.executable, "-m", "glmpatch", "serve"]
            program = ["bash", ROOT / words[1]] if words[0] == "bash" else program
            done = run([*program, *rest], DRY_RUN="1", **variables)
            assert done.returncode == 0, done.stderr
        case ["bash", script] if script.endswith("/submission/launch_server.sh"):  # a bundle's copy
            bundled = run([sys.executable, "-m", "glmpatch", "bundle", tmp_path, "--no-settings"])
            assert bundled.returncode == 0, bundled.stderr
            done = run(["bash", tmp_path / "submission/launch_server.sh"], DRY_RUN="1", **variables)
            assert done.returncode == 0, done.stderr
        case ["glmpatch", *rest]:
            parse_only(["-m", "glmpatch", *rest], monkeypatch)
        case ["python", *rest]:
            parse_only(rest, monkeypatch)
        case ["make", *rest]:
            subprocess.run(["make", "--dry-run", *rest], cwd=ROOT, capture_output=True, check=True)
        case ["pytest", *rest]:
            assert all((ROOT / word).exists() for word in rest if "/" in word)
        case ["modal", "run" | "deploy", *_]:
            check_modal(words[1:], monkeypatch)
        case _:
            assert words[:2] == ["modal", "app"] or words[:2] == ["modal", "secret"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere_and_commands_are_in_blocks_that_are_tested(page):
    text = page.read_text()
    assert not re.findall(r"(?m)^    (?:glmpatch|python|GLMPATCH\w*=)", text)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = Path(page.parent, file) if file else page
        assert target.exists(), file
        if anchor:
            prose = re.sub(r"(?ms)^```.*?^```", "", target.read_text())  # Comments are no headings.
            headings = re.findall(r"(?m)^#+ (.*)", prose.lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_pages_that_code_and_configs_name_exist():
    folders = ("glmpatch", "kernels", "bench", "tests", "deploy")
    files = [*ROOT.glob("*.py"), *ROOT.glob("submission/*.*")]
    files += [path for folder in folders for path in (ROOT / folder).rglob("*.*")]
    named = {
        (str(path.relative_to(ROOT)), page)
        for path in files
        if path.suffix in (".py", ".sh", ".yaml")
        for page in re.findall(r"\bdocs/[\w-]+\.md", path.read_text())
    }
    assert named and not {(file, page) for file, page in named if not (ROOT / page).exists()}
