"""One try at a start: vLLM is ready once it is healthy and its receipts have passed."""

import time
from collections.abc import Callable
from dataclasses import replace

from glmpatch import envs
from glmpatch.errors import printable
from glmpatch.host import secrets
from glmpatch.host.exits import say
from glmpatch.serving.at_work import at_work
from glmpatch.serving.budget import Budget
from glmpatch.serving.config import ServeConfig
from glmpatch.serving.flags import words_of
from glmpatch.serving.ready import is_up, ready_line
from glmpatch.serving.registry import Registration
from glmpatch.serving.watch import Failure, Watch


class Attempt:
    """With a `budget`, it leaves time for another try."""

    def __init__(
        self,
        config: ServeConfig,
        own: Registration,
        budget: Budget | None,
        on_ready: Callable[[], None],
    ) -> None:
        self._config, self._own, self._budget, self._on_ready = config, own, budget, on_ready
        self._secrets = secrets.known_secrets(words_of(config.args.flags), config.env.variables)
        self.watch = Watch(own.enter, len(config.ranks))
        own.listener = self.watch.take

    def check(self, pid: int) -> Failure | bool:
        """Whether the server is ready, or why it never will be."""
        if not is_up(self._own.node):
            return self._cleaned(failure) if (failure := self._while_starting(pid)) else False
        if failure := self._judge_receipts():
            return self._cleaned(failure)
        self._on_ready()
        self._own.enter("serving")
        node = self._own.node
        phases = ", ".join(f"{name} {seconds:.0f}" for name, seconds in node.phases.items())
        say(f"the start took {sum(node.phases.values()):.0f} s: {phases}")
        say(ready_line(node))
        node.ready = True
        return True

    def ended(self, exit_code: int) -> Failure:
        return self._cleaned(self.watch.ended(exit_code))

    def _while_starting(self, pid: int) -> Failure | None:
        config, watch = self._config, self.watch
        if time.monotonic() > watch.began + config.deadline_s:
            late = f"it was not ready in {config.deadline_s:g} s (see VLLM_ENGINE_READY_TIMEOUT_S)"
            return watch.late("; ".join([late, *self._own.node.problems()]))
        if self._budget and self._budget.must_give_up(watch):
            return watch.late(f"it left only the time for a stock start (see {envs.START_S})")
        # A last resort has nothing to give way to, and a node may be waiting for the others.
        is_watched = config.patches and not (self._own.node.fallback() or config.cluster)
        return watch.failure(pid, look_for_hangs=bool(is_watched))

    def _judge_receipts(self) -> Failure | None:
        node, env = self._own.node, self._config.env
        work = at_work(node.receipts())
        for line in work.lines() if node.patches else ():
            say(line)
        problems = node.problems_by_patch()
        for name in (name for name in env.require if name not in work.patches):
            problems[f"{envs.REQUIRE} names {name}, which is not at work"] = name
        for each in node.dropped():
            say(printable(secrets.hide(str(each), self._secrets), 1500))
            if env.fallback is False:
                problems[f"{each.patch} failed its check, and {envs.FALLBACK} is 0"] = each.patch
        if not problems:
            return None
        at_fault = () if None in problems.values() else filter(None, problems.values())
        return Failure("receipts", "; ".join(problems), tuple(dict.fromkeys(at_fault)))

    def _cleaned(self, failure: Failure) -> Failure:
        """A cause quotes vLLM's errors, and is shown and stored."""
        return replace(failure, cause=printable(secrets.hide(failure.cause, self._secrets), 1200))
