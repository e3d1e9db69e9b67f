"""`short_first`: who gets a step's prefill tokens, among the prompts that there is room for.

vLLM's queues keep their order. A prompt passes another only if both fit `max_num_seqs` and the
cache at once, so it takes nothing from the other but time. Without that room, nothing is changed.
"""

import itertools
import math
from collections.abc import Container, Hashable, Iterator, Sequence
from weakref import WeakKeyDictionary, WeakSet

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from glmpatch.envs import Env
from glmpatch.patches.scheduler.passing import PassingPolicy, Prompt
from glmpatch.patches.scheduler.prefixes import Prefixes

_LOOK_AHEAD = 32  # waiting requests; it bounds the time that a step spends here
_WORTH_A_WAIT = 1024  # shared tokens, for which a request begins to wait
# With a threshold stock would start it at once, so only a large saving is worth the change.
_WORTH_A_DELAY = 8192


class EarlyEnds:
    """Blocks are evicted in the order in which their requests ended.

    One that ends early would go before the prompts that it passed, and its next turn would compute
    it again. So its blocks count as freed in the step in which it would have ended without passing.
    """

    def __init__(self, prefixes: Prefixes) -> None:
        self._prefixes = prefixes
        self._leads: dict[Request, int] = {}  # in steps

    def note(
        self, prompts: Sequence[Prompt[Request]], passing: Container[Request], chunk: int
    ) -> None:
        ahead = 0
        for prompt in prompts:
            if prompt.request in passing:
                self._leads.setdefault(prompt.request, math.ceil(ahead / chunk))
            else:
                ahead += prompt.work

    def step(self) -> None:
        for request in [each for each in self._leads if each.is_finished()]:
            self._leads[request] -= 1
            if self._leads[request] < 0:
                del self._leads[request]
                self._prefixes.refresh(request)


class ShortFirst:
    """`plan` comes before vLLM schedules a step, `admits` while it does, and `settle` after."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._prefixes = Prefixes(scheduler.kv_cache_manager)
        self._policy = PassingPolicy()
        self.early_ends = EarlyEnds(self._prefixes)
        # With a threshold vLLM prefills several prompts at once, and admits more than will fit.
        overbooks = scheduler.scheduler_config.long_prefill_token_threshold > 0
        # In a fuller cache any change of order also changes what is evicted, for better or worse.
        self._share = Env.read().passing_share / (2 if overbooks else 1)
        self._worth_a_wait = _WORTH_A_DELAY if overbooks else _WORTH_A_WAIT
        self._crowded = False  # one that `max_num_seqs` allows finds no blocks
        self._by_priority = scheduler.scheduler_config.policy == "priority"
        self._with_room: set[Request] = set()  # of those that wait
        self._held: list[Request] = []  # in this step
        self._passed: WeakSet[Request] = WeakSet()  # held in an earlier step, and waiting still
        self._tickets: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._serials = itertools.count()

    def plan(self, chunk: int, prefills: Sequence[Request]) -> dict[Request, int]:
        """The tokens kept for prompts that go first. The rest of the chunk is shared as ever."""
        self._with_room.clear()
        self._crowded = False
        prompts = list(self._prompts(prefills))
        if reserved := self._policy.reserve(chunk, prompts, self._threshold()):
            self.early_ends.note(prompts, reserved, chunk)
        return reserved

    def admits(self, request: Request, has_tokens: bool) -> bool:
        """Whether vLLM may start this waiting request now. If not, it keeps its place."""
        if request not in self._passed:
            self._tickets[request] = next(self._serials)
        if request not in self._with_room:
            if not self._held:
                return True
            self._scheduler.max_num_active_reqs = 0  # what room there is belongs to those held
            return False
        # To wait for a prefix would keep out those without room, which stock prefills alongside.
        if has_tokens and (
            (self._crowded and self._threshold()) or not self._is_being_computed(request)
        ):
            return True
        self._held.append(request)
        return False

    def settle(self) -> None:
        scheduler = self._scheduler
        # They wait for capacity, and vLLM's metrics would call them blocked.
        scheduler.deferred_waiting.difference_update(self._held)
        if started := [each for each in self._passed if each.status == RequestStatus.RUNNING]:
            # The last of the list is preempted first. That must not be one that was passed.
            scheduler.running.sort(key=self._tickets.__getitem__)
            self._passed.difference_update(started)
        self._passed.update(self._held)
        self._held.clear()

    def _prompts(self, prefills: Sequence[Request]) -> Iterator[Prompt[Request]]:
        """Those that there is room for, in the order in which vLLM would serve them."""
        scheduler, prefixes = self._scheduler, self._prefixes
        pool, block = scheduler.kv_cache_manager.block_pool, scheduler.block_size
        spare = (1 - self._share) * pool.num_gpu_blocks
        spare = max(spare, scheduler.kv_cache_manager.watermark_blocks)
        room = (pool.get_num_free_blocks() - spare) * block
        leaders: dict[Hashable, Request] = {}
        for serial, request in enumerate((*prefills, *self._admissible())):
            is_waiting = serial >= len(prefills)
            done = request.num_computed_tokens or prefixes.cached(request)
            leader = leaders.setdefault(prefixes.next_block(request, done), request)
            if request.num_computed_tokens:
                leader, held = request, done
            elif leader is request:
                held = prefixes.cached(request, in_use=True)
            else:
                held = done = prefixes.shared(request, leader)
            if (room := room - (request.num_tokens - held + block)) < 0:
                self._crowded = True
                return
            if is_waiting:
                self._with_room.add(request)
            priority = request.priority if self._by_priority else 0
            ready = leader is request and self._is_ready(request)
            work = request.num_tokens - done
            yield Prompt(request, priority, work, ready)

    def _admissible(self) -> Iterator[Request]:
        scheduler = self._scheduler
        taken = len(scheduler.running) + scheduler.num_waiting_for_streaming_input
        free = scheduler.max_num_active_reqs - taken
        if scheduler.pause_state != PauseState.UNPAUSED:
            free = 0
        queue = itertools.chain(scheduler.kv_holding_waiting, scheduler.waiting)
        return itertools.islice(queue, max(min(free, _LOOK_AHEAD), 0))

    def _is_being_computed(self, request: Request) -> bool:
        """vLLM looks a prefix up only at admission, so starting now would compute it again."""
        prefills, prefixes = self._scheduler._inflight_prefills, self._prefixes
        if request.num_computed_tokens or not prefills:
            return False
        least = prefixes.cached(request) + (1 if request in self._passed else self._worth_a_wait)
        return any(prefixes.shared(request, each) >= least for each in prefills)

    def _is_ready(self, request: Request) -> bool:
        """False while its grammar compiles, or its blocks are on their way from CPU memory."""
        scheduler = self._scheduler
        if not scheduler._is_blocked_waiting_status(request.status):
            return True
        if request.request_id in scheduler.finished_recving_kv_req_ids:
            return True
        structured = request.structured_output_request
        return not request.num_computed_tokens and bool(structured and structured.is_grammar_ready)

    def _threshold(self) -> int | None:
        """The most tokens that vLLM will give one prompt in this step."""
        options = self._scheduler.scheduler_config
        if not (threshold := options.long_prefill_token_threshold):
            return None
        requests = sum(self._scheduler.get_request_counts())
        fair = options.max_num_batched_tokens // requests
        return max(threshold, fair * options.long_prefill_token_threshold_adaptive)
