"""Keeps secrets out of vLLM's log, which quotes its configuration in every process."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from glmpatch.host.secrets import hide


def hide_in_log(secrets: Sequence[str]) -> None:
    """At the records' source, so that it holds for every handler and format."""
    make = logging.getLogRecordFactory()

    def make_hidden(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        if str(record.name).startswith("vllm"):
            with contextlib.suppress(Exception):  # The handler reports a message that fails.
                record.msg, record.args = hide(record.getMessage(), secrets), None
                if record.exc_info:  # Formatters take this in place of their own.
                    trace = logging.Formatter().formatException(record.exc_info)
                    record.exc_text = hide(trace, secrets)
        return record

    logging.setLogRecordFactory(make_hidden)
