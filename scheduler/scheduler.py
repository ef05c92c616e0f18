"""Decides what runs in each step.

There are no phases: a step hands one budget of tokens to requests that know more tokens than they
have computed. Requests are served in order of arrival and only the youngest is ever preempted, so
the oldest always advances and none starves.
"""

from collections import OrderedDict
from collections.abc import Sequence

from msgspec import Struct

from lockstep.scheduler.block_pool import BlockPool
from lockstep.scheduler.constraint import Constraint
from lockstep.scheduler.drafts import SPARE_ROWS, Speculation
from lockstep.scheduler.messages import Admission, Chunk, Outcome, Request, Step, Update
from lockstep.scheduler.progress import Progress


class Limits(Struct, frozen=True):
    blocks: int
    block_size: int
    max_requests: int
    token_budget: int
    chunked_prefill: bool = True
    prefix_caching: bool = True
    speculation: Speculation | None = None

    def refusal(self, prompt_length: int, max_tokens: int) -> str | None:
        """Why such a request could not finish even with the whole pool, if it could not."""
        # The last token is drawn but never computed.
        needed, room = prompt_length + max_tokens - 1, self.blocks * self.block_size
        if needed <= room:
            return None
        return (
            f"a prompt of {prompt_length} tokens with up to {max_tokens} more needs {needed} "
            f"positions, and the KV cache has {room}; lower max_tokens or raise "
            "kv_cache_memory_bytes"
        )


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.blocks)
        self.preemptions = 0
        self._waiting: OrderedDict[int, Progress] = OrderedDict()
        self._running: dict[int, Progress] = {}  # oldest first
        self._dropped: list[int] = []
        self._steps = 0

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    @property
    def running(self) -> int:
        return len(self._running)

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        if request.id in self._waiting or request.id in self._running:
            raise ValueError(f"request {request.id} is already scheduled")
        if refusal := self.limits.refusal(len(request.prompt), request.sampling.max_tokens):
            raise ValueError(refusal)
        self._waiting[request.id] = Progress(request, constraint)

    def abort(self, request: int) -> None:
        """Forget a request, if it is still here. Call this between steps."""
        if request in self._running:
            self._stop_running(self._running[request])
        self._waiting.pop(request, None)

    def schedule(self) -> Step | None:
        """The next step, which `finish` must get back before another is asked for."""
        if not self:
            return None
        step = Step(self._steps, [], [], [])
        self._steps += 1
        budget, preemptions = self.limits.token_budget, self.preemptions
        for progress in list(self._running.values()):
            count = min(len(progress.tokens) - progress.computed, budget)
            if count <= 0 or not self._make_room(progress, count):
                break
            step.chunks.append(self._chunk(progress, count, len(progress.blocks)))
            budget -= count
        while (
            self._waiting
            and budget > 0
            and len(self._running) < self.limits.max_requests
            and self.preemptions == preemptions
            and (count := self._admit_next(step, budget))
        ):
            budget -= count
        self._complete(step, budget)
        step.dropped, self._dropped = self._dropped, []
        return step

    def finish(self, step: Step, outcomes: Sequence[Outcome]) -> list[Update]:
        updates = []
        for chunk, outcome in zip(step.chunks, outcomes, strict=True):
            progress = self._running[chunk.request]
            update = progress.advance(chunk, outcome)
            if self._caches(progress) and not outcome.failure:
                self._publish(progress, chunk)
            if update.finish_reason:
                self._stop_running(progress)
            if outcome.scores or update.finish_reason:
                updates.append(update)
        return updates

    def _complete(self, step: Step, budget: int) -> None:
        """Give drafts, from what is left over, and grammar masks to the chunks that draw."""
        size, speculation = self.limits.block_size, self.limits.speculation
        spare = SPARE_ROWS - (self.limits.token_budget - budget)
        for chunk in step.chunks:
            progress = self._running[chunk.request]
            end, claimed = chunk.start + chunk.count, progress.request.claim is not None
            if end < len(progress.tokens):
                continue
            if claimed or (speculation and spare > 0):
                room = (len(progress.blocks) + self.pool.available) * size - end
                most = min(budget, room, budget if claimed else spare)
                chunk.drafts = progress.drafts(max(most, 0), speculation)
            if progress.constraint:
                chunk.masks = progress.constraint.masks(chunk.drafts)
                del chunk.drafts[len(chunk.masks) - 1 :]
            if drafted := len(chunk.drafts):
                chunk.count, chunk.scored = chunk.count + drafted, chunk.scored + drafted
                chunk.new_blocks += self._grow(progress, end + drafted)
                budget, spare = budget - drafted, spare - drafted

    def _caches(self, progress: Progress) -> bool:
        return self.limits.prefix_caching and progress.request.claim is None

    def _grow(self, progress: Progress, positions: int) -> list[int]:
        new = [self.pool.take() for _ in range(self._blocks_for(positions) - len(progress.blocks))]
        progress.blocks += new
        return new

    def _blocks_for(self, positions: int) -> int:
        return -(-positions // self.limits.block_size)

    def _make_room(self, progress: Progress, count: int) -> bool:
        """Preempt the youngest until `progress` has room for `count` more, or is the one."""
        needed = self._blocks_for(progress.computed + count) - len(progress.blocks)
        while progress.request.id in self._running and needed > self.pool.available:
            youngest = next(reversed(self._running.values()))
            self._stop_running(youngest)
            self._waiting[youngest.request.id] = youngest
            self._waiting.move_to_end(youngest.request.id, last=False)
            self.preemptions += 1
        return progress.request.id in self._running

    def _admit_next(self, step: Step, budget: int) -> int:
        """Start the request that has waited longest, if it fits. Returns the tokens it takes."""
        progress = next(iter(self._waiting.values()))
        request, size = progress.request, self.limits.block_size
        hits = []
        if self._caches(progress):
            hits = self.pool.find(progress.block_hashes(0, progress.next_scored // size, size))
        # Room for all that it knows, or it would start only to be preempted.
        needed = self._blocks_for(len(progress.tokens)) - len(hits)
        if needed + self.pool.cost_of_sharing(hits) > self.pool.available:
            return 0
        count = len(progress.tokens) - len(hits) * size
        if self.limits.chunked_prefill:
            count = min(count, budget)
        elif count > budget and any(chunk.count > 1 for chunk in step.chunks):
            return 0  # A prompt past the budget runs whole, but only as a step's first prompt.

        self._running[request.id] = self._waiting.pop(request.id)
        self.pool.share(hits)
        progress.blocks, progress.computed = hits, len(hits) * size
        if progress.cached is None:
            progress.cached = progress.computed
        step.admitted.append(
            Admission(request.id, list(progress.tokens), len(request.prompt), request.sampling)
        )
        step.chunks.append(self._chunk(progress, count, 0))
        return count

    def _chunk(self, progress: Progress, count: int, blocks_sent: int) -> Chunk:
        end = progress.computed + count
        self._grow(progress, end)
        scored = max(0, end - progress.next_scored)
        new_blocks = progress.blocks[blocks_sent:]
        return Chunk(progress.request.id, progress.computed, count, scored, new_blocks)

    def _publish(self, progress: Progress, chunk: Chunk) -> None:
        size = self.limits.block_size
        begin, end = chunk.start // size, progress.computed // size
        if begin < end:
            for index, name in enumerate(progress.block_hashes(begin, end, size), begin):
                self.pool.publish(progress.blocks[index], name)

    def _stop_running(self, progress: Progress) -> None:
        del self._running[progress.request.id]
        self.pool.release(progress.blocks)
        progress.blocks, progress.computed = [], 0
        self._dropped.append(progress.request.id)
