"""What settings files, and the one that is baked into a bundle, add to a start."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from glmpatch import envs
from glmpatch.envs import Env
from glmpatch.errors import printable
from glmpatch.host import secrets
from glmpatch.patching.activation import checkouts_submission, submission_folder
from glmpatch.serving.flags import Flag, parse_flags

FILE = "settings.json"


def baked_file() -> Path | None:
    """What `glmpatch bundle` has put beside launch_server.sh."""
    path = Path(submission_folder(), FILE)
    return path if path.is_symlink() or path.exists() else None


def read(paths: Sequence[str], shell: Env, *, check: bool) -> tuple[list[Flag], Env, list[str]]:
    """The files' flags, the environment under their variables, and notes for the user.

    A bundle's own settings are the weakest. In a checkout they only wait to be copied.
    """
    baked = None if checkouts_submission() else baked_file()
    flags: list[Flag] = []
    variables: dict[str, str] = {}
    notes = []
    for path in filter(None, [baked, *map(Path, paths)]):
        from glmpatch.serving.settings_file import SettingsFile  # pydantic is slow to import

        stored = SettingsFile.load(path)
        flags += parse_flags(stored.arguments, refuse_unknown=check)
        notes += stored.notes
        own = stored.environment
        if path is baked:
            own = {name: own[name] for name in own if not shell.variables.get(name)}
            notes.append(
                f"using the settings baked into {path}: {described(stored.arguments, own)}"
            )
        variables |= own
    env = under(shell, variables)
    notes += [
        f"--settings sets {name}={printable(now)}, in place of the shell's {printable(before)}"
        for name in variables
        if (before := shell.variables.get(name)) and (now := env.variables[name]) != before
    ]
    return flags, env, notes


def under(shell: Env, stored: Mapping[str, str]) -> Env:
    """A file's variables win over the shell's, but never make a start less strict, or patched."""
    env = shell.updated(stored)
    required = shell.require + (env.require if shell.patching else ())
    kept = {envs.REQUIRE: ",".join(dict.fromkeys(required))} if envs.REQUIRE in stored else {}
    if not shell.patching:
        kept[envs.PATCHING] = shell.variables[envs.PATCHING]
    if shell.fallback is False:
        kept[envs.FALLBACK] = shell.variables[envs.FALLBACK]
    return env.updated(kept)


def described(arguments: Sequence[str], variables: Mapping[str, str]) -> str:
    words = [*(f"{name}={value}" for name, value in variables.items() if value), *arguments]
    return printable(shlex.join(secrets.hide_in_words(words)), 2000) or "the defaults"
