"""Every measurement, appended as a JSON line when it is made, so that a run can resume."""

import contextlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from glmpatch.plan import Config
from glmpatch.plan.entry import Key

_FORMAT = 1
WRONG = "was wrong"


@dataclass(frozen=True)
class Result:
    """What one config did at one token count."""

    # "search"; "confirm": the fastest config, timed in turn with stock; "search_layers": whole
    # layers with a config for each op; or "layers": the fastest of those, timed in turn with the
    # same less this op's
    stage: str
    tokens: int
    config: Config
    error: float | None = None
    time_us: float | None = None
    stock_us: float | None = None
    failure: str | None = None
    fatal: bool = False  # it crashed or hung the process

    @property
    def is_verdict(self) -> bool:
        """Whether the kernel was seen to be right or wrong. Any other failure may pass."""
        return self.failure is None or self.failure.startswith(WRONG)

    @property
    def first_line(self) -> str:
        """Of the failure, which for a compiler's error is long."""
        return (self.failure or "").partition("\n")[0][:200]


class Journal:
    """One that cannot be written goes on in memory."""

    def __init__(self, path: Path, *, resume: bool) -> None:
        self._path = path
        self._results: dict[str, Result] = {}
        content = b""
        with contextlib.suppress(OSError):
            content = path.read_bytes()
        if content and not content.endswith(b"\n"):  # a run was killed as it wrote
            self._append("")
        for line in content.splitlines() if resume else ():
            with contextlib.suppress(ValueError, TypeError, KeyError):
                record = json.loads(line)
                if record["format"] == _FORMAT:
                    result = Result(**{name: record[name] for name in Result.__annotations__})
                    self._remember(record["key"], result)

    def get(self, key: Key, stage: str, tokens: int, config: Config) -> Result | None:
        return self._results.get(_name(key.digest, stage, tokens, config))

    def add(self, key: Key, result: Result) -> None:
        record = {"format": _FORMAT, "key": key.digest, "op": key.op, **asdict(result)}
        self._append(json.dumps(record))
        self._remember(key.digest, result)

    def _append(self, line: str) -> None:
        with contextlib.suppress(OSError), self._path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def _remember(self, digest: str, result: Result) -> None:
        self._results[_name(digest, result.stage, result.tokens, result.config)] = result


def _name(*parts: object) -> str:
    return json.dumps(parts, sort_keys=True)
