"""How many starts have set out to tune a case that has no entry yet. Each leaves an empty file."""

import contextlib
import shutil
import uuid
from pathlib import Path

from glmpatch.plan.entry import Key
from glmpatch.plan.store import cache_folder

_FORMAT = 1


def count(key: Key) -> int:
    with contextlib.suppress(OSError):
        return len(list(_folder(key).iterdir()))
    return 0


def add(key: Key) -> None:
    with contextlib.suppress(OSError):
        _folder(key).mkdir(parents=True, exist_ok=True)
        (_folder(key) / uuid.uuid4().hex).touch()


def clear(key: Key) -> None:
    shutil.rmtree(_folder(key), ignore_errors=True)


def _folder(key: Key) -> Path:
    return cache_folder() / "attempts" / str(_FORMAT) / key.digest
