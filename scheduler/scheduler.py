"""Decides what runs in each step.

There are no phases: a step hands one budget of tokens to requests that know more tokens than they
have computed. Running requests are served in the order that they started, and the last is
preempted first, so the oldest always advances. Priorities reorder all but that one. Groups take
turns to start theirs, and while there are several, none takes more than its share of a step. A
request whose prefix another is computing keeps its place, and waits to share it.

Several steps may be in flight, and they end in order. So a page can be given out again while a
step in flight still writes to it: every rank runs that step first.
"""

from collections.abc import Iterable, Sequence
from functools import partial

from lockstep.scheduler.cache.pages import Held, Hit, Pages
from lockstep.scheduler.cache.prefixes import Coming, PromptScores
from lockstep.scheduler.constraint import Constraint
from lockstep.scheduler.drafts import SPARE_ROWS
from lockstep.scheduler.groups import Group, Groups
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import AUDITS, Admission, Chunk, Outcome, Request, Step, Update
from lockstep.scheduler.request_state import RequestState
from lockstep.scheduler.sharing import SiblingFinder

_MOST_ROWS_TO_FOLLOW = 512
"""Behind a longer step, another would hide little of the host's work and delay new requests."""


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._pages = Pages(limits.pages, limits.block_size, limits.kinds)
        self.pool = self._pages.pool
        self._windowed = any(kind.window for kind in limits.kinds)
        self.preemptions = 0
        self._states: dict[int, RequestState] = {}
        self._groups, self._siblings = Groups(), SiblingFinder()
        self._scores, self._coming = PromptScores(limits.block_size), Coming(limits.block_size)
        self._running: dict[int, RequestState] = {}  # oldest first
        self._dropped: list[int] = []
        self._steps = self._in_flight = 0
        self._ahead = limits.ahead and limits.stages == 1
        self._budget = limits.step_budget
        self._ranked = self._unsorted = False  # whether requests have had priorities
        self._depth = 1  # how many may be in flight, given what the last step was

    def __len__(self) -> int:
        return len(self._states)

    @property
    def running(self) -> int:
        return len(self._running)

    def pages_by_kind(self) -> dict[str, int]:
        """Empty for a model with one kind of cache."""
        if len(self.limits.kinds) == 1:
            return {}
        return self._pages.held_by_kind(state.held for state in self._running.values())

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        if request.id in self._states:
            raise ValueError(f"request {request.id} is already scheduled")
        if refusal := self.limits.refusal(len(request.prompt), request.sampling.max_tokens):
            raise ValueError(refusal)
        self._states[request.id] = state = RequestState(*self._siblings.join(request), constraint)
        self._groups.add(state)
        self._ranked |= request.priority != 0

    def abort(self, request: int) -> None:
        """Forget a request, if it is still here. What it has in flight comes to nothing."""
        if state := self._states.pop(request, None):
            if request in self._running:
                self._stop_running(state)
            self._groups.remove(state)

    def forget_prefixes(self) -> None:
        self.pool.forget_prefixes()
        self._scores.clear()

    def set_stalled(self, groups: Iterable[int]) -> None:
        """The groups whose clients have stopped reading, and which give way to all others."""
        self._groups.stalled = frozenset(groups)

    def admission(self, request: int) -> Admission:
        """All that a new rank needs to know of a running request."""
        state = self._running[request]
        prompt, sampling = state.request.prompt, state.request.sampling
        return Admission(request, list(state.tokens), len(prompt), sampling)

    def schedule(self) -> Step | None:
        """The next step, if one can be made now. `finish` must get steps back in their order."""
        if not self or self._in_flight >= self._depth:
            return None
        step = Step(self._steps, [], [], [])
        if self._unsorted:
            self._sort_running()
        self._groups.allow(self._budget, self.limits.share)
        if len(self._groups) > 1:
            self._make_way()
        preemptions = self.preemptions
        budget, room = self._continue_running(step)
        while (
            budget > 0
            and room
            and self.preemptions == preemptions
            and (group := self._groups.in_turn())
            and (count := self._admit_next(step, group, budget)) is not None
        ):
            budget, group.allowance = budget - count, group.allowance - count
        if not step.chunks:  # Every request awaits a mask or a token, or gave way to a stalled one.
            return self.schedule() if self.preemptions > preemptions else None
        self._steps, self._in_flight = self._steps + 1, self._in_flight + 1
        self._depth = self._depth_after(self._budget - budget, self._complete(step, budget))
        if self._pages.state_pages:
            for chunk in step.chunks:
                self._recur(chunk)
        step.dropped, self._dropped = self._dropped, []
        return step

    def counts(self, step: Step, chunk: Chunk) -> bool:
        """Not if its request has ended or been preempted since the step was made."""
        state = self._running.get(chunk.request)
        return state is not None and state.since <= step.number

    def finish(self, step: Step, outcomes: Sequence[Outcome]) -> list[Update]:
        self._in_flight -= 1
        updates, size = [], self.limits.block_size
        for chunk, outcome in zip(step.chunks, outcomes, strict=True):
            if not self.counts(step, chunk):
                continue
            state = self._running[chunk.request]
            if state.scores_prompt and self._caches(state):
                scores = outcome.scores[: len(state.request.prompt) - 1 - state.next_scored]
                self._scores.take(state, scores, state.next_scored + len(scores))
            update = state.advance(chunk, outcome)
            if self._windowed or chunk.recurrence or chunk.start // size < state.computed // size:
                sound = self._caches(state) and not outcome.failure
                names = partial(state.block_name, size) if sound else None
                self._pages.land(state.held, chunk.start, state.computed, names)
            if update.finish_reason:
                self.abort(chunk.request)
            if update.scores or update.prompt_scores or update.finish_reason:
                updates.append(update)
        return updates

    def _sort_running(self) -> None:
        """By priority, but that the one that came first goes first, whatever its own is."""
        first = min(self._running, default=None)
        order = sorted(self._running.items(), key=lambda e: (e[0] != first, e[1].request.priority))
        self._running, self._unsorted = dict(order), False

    def _depth_after(self, rows: int, awaits_tokens: bool) -> int:
        limits = self.limits
        if limits.stages > 1:
            return limits.stages + bool(limits.full_rows and rows >= limits.full_rows)
        return 1 if awaits_tokens or rows > _MOST_ROWS_TO_FOLLOW else limits.steps_in_flight

    def _decodes_in_a_step(self) -> int:
        """A pipeline's steps should each have as many."""
        limits, running = self.limits, len(self._running)
        steps = limits.stages
        if steps > 1 and limits.full_rows and running >= limits.full_rows * (steps + 1):
            steps += 1
        return -(-running // steps)

    def _continue_running(self, step: Step) -> tuple[int, bool]:
        """Returns the budget that is left, and whether every request could be given room."""
        budget, ahead = self._budget, self._ahead
        decodes = self._decodes_in_a_step()
        for state in list(self._running.values()):
            if not (state.on_ranks or self._catches_up(state)):
                continue
            own, wanted = self._groups.of(state), state.wants(ahead)
            count = wanted
            if count > budget or count > own.allowance:
                count = min(budget, own.allowance)
            if count <= 0 or (wanted == 1 and not decodes) or state.awaits_mask:
                continue
            if state.sent + count > state.held.room and not self._make_room(state, count):
                # Younger ones must land before they can give up their pages.
                if state.request.id in self._running:
                    return budget, False
                continue
            self._add_chunk(step, state, count)
            budget, own.allowance = budget - count, own.allowance - count
            decodes -= wanted == 1
        return budget, True

    def _complete(self, step: Step, budget: int) -> bool:
        """Give drafts, from what is left over, and grammar masks to the chunks that draw.

        Both follow from a request's last token. Returns whether the next step may want either.
        """
        speculation = self.limits.speculation
        spare, waits = SPARE_ROWS - (self._budget - budget), False
        for chunk in step.chunks:
            state = self._running[chunk.request]
            end, claimed = state.sent, state.request.claim is not None
            guesses = claimed or (speculation and spare > 0)
            if end < len(state.tokens) or not (guesses or state.constraint):
                continue
            waits = True
            if guesses and end == len(state.tokens):
                room = self._pages.most_room(state.held) - end
                most = min(budget, room, budget if claimed else spare)
                if state.request.group == AUDITS:
                    most = min(most, (audits := self._groups.of(state)).allowance)
                    audits.allowance -= most
                chunk.drafts = state.drafts(max(most, 0), speculation)
            if state.constraint:
                chunk.masks = state.constraint.masks(chunk.drafts)
                del chunk.drafts[len(chunk.masks) - 1 :]
            if drafted := len(chunk.drafts):
                chunk.count, chunk.scored = chunk.count + drafted, chunk.scored + drafted
                state.sent += drafted
                chunk.new_pages += self._pages.grow(state.held, state.sent)
                budget, spare = budget - drafted, spare - drafted
        return waits

    def _caches(self, state: RequestState) -> bool:
        return self.limits.prefix_caching and state.request.claim is None

    def _recur(self, chunk: Chunk) -> None:
        """Drafts leave the state alone. A claim's need not, since a wrong one ends its request."""
        state = self._running[chunk.request]
        start, end, caches = chunk.start, chunk.start + chunk.count, self._caches(state)
        end -= len(chunk.drafts) if state.request.claim is None else 0
        chunk.recurrence = self._pages.recur(state.held, start, end, caches)
        if self.limits.stages > 1 and start >= len(state.request.prompt):
            chunk.recurrence.tokens = state.tokens[start:end]

    def _make_room(self, state: RequestState, count: int) -> bool:
        """Preempt the youngest until `state` has room for `count` more, or is the one.

        It stops at one that is in flight, which would lose that work, perhaps again and again.
        """
        needed = self._pages.lacks(state.held, state.sent + count)
        while state.request.id in self._running and needed > self.pool.available:
            youngest, own = next(reversed(self._running.values())), self._groups.of(state).running
            if len(own) > len(self._groups.of(youngest).running) + 1:
                youngest = next(reversed(own.values()))  # A larger group makes its own room.
            if youngest.in_flight:
                return False
            self._preempt(youngest)
        return state.request.id in self._running

    def _make_way(self) -> None:
        """A large group that has every place, or every page, gives some to the one in turn."""
        if group := self._groups.in_turn():
            places = self.limits.max_requests
            while (other := self._groups.yielding_to(group, places)) and (
                self._hit_if_it_fits(group.next) is None
            ):
                self._preempt(other)

    def _preempt(self, state: RequestState) -> None:
        self._stop_running(state)
        self._groups.add(state, first=True)
        self.preemptions += 1

    def _hit(self, state: RequestState) -> Hit:
        if not self._caches(state):
            return Hit()
        size, reach = self.limits.block_size, partial(self._scores.reach, state)
        most = (len(state.tokens) - 1) // size
        return self._pages.find(partial(state.block_name, size), most, reach)

    def _starts(self, state: RequestState, hit: Hit) -> bool:
        """Takes the hit, unless it should wait for a longer one. It holds nothing meanwhile."""
        size = self.limits.block_size
        state.awaited = None if self._is_oldest(state) else self._coming.awaited(state, hit.blocks)
        if state.awaited:
            other, positions = state.awaited
            other.held.wanted.add(positions // size)
            return False
        self._pages.start(state.held, hit)
        # A chat's next turn repeats the prompt, but for a few tokens that its template may change.
        state.held.wanted.add((len(state.request.prompt) - max(size // 4, 1)) // size)
        state.computed = state.sent = hit.blocks * size
        self._scores.give(state, hit.blocks)
        return True

    def _catches_up(self, state: RequestState) -> bool:
        """For one that the ranks have not been told of. It may have just been preempted."""
        if state.awaited is None:
            return state.request.id in self._running
        other, positions = state.awaited
        waits = other.on_ranks and other.computed < positions and not self._is_oldest(state)
        return not waits and self._starts(state, self._hit(state))

    def _is_oldest(self, state: RequestState) -> bool:
        return state is next(iter(self._running.values()))

    def _hit_if_it_fits(self, state: RequestState) -> Hit | None:
        """What a waiting request would start from, or `None` if it cannot start."""
        if len(self._running) >= self.limits.max_requests:
            return None
        hit = self._hit(state)
        # Room for all that it knows, or it would start only to be preempted.
        return hit if self._pages.fits(hit, len(state.tokens), self.limits.longest_chunk) else None

    def _admit_next(self, step: Step, group: Group, budget: int) -> int | None:
        """Start the group's next request, if it fits. Returns the tokens that it takes."""
        state = group.next
        request, size = state.request, self.limits.block_size
        if (hit := self._hit_if_it_fits(state)) is None:
            return None
        count = len(state.tokens) - hit.blocks * size
        if self.limits.chunked_prefill:
            count = min(count, budget, group.allowance)
        elif count > budget and any(chunk.count > 1 for chunk in step.chunks):
            return None  # A prompt past the budget runs whole, but only as a step's first prompt.

        self._groups.start(group)
        self._running[request.id] = state
        self._unsorted = self._ranked
        state.since = step.number
        if not self._starts(state, hit):
            return 0
        self._add_chunk(step, state, count)
        return count

    def _add_chunk(self, step: Step, state: RequestState, count: int) -> None:
        start, held = state.sent, state.held
        pages_sent = len(held.pages)
        if not state.on_ranks:
            state.on_ranks, pages_sent = True, 0
            state.cached = start if state.cached is None else state.cached
            step.admitted.append(state.siblings.admit(state.request, state.tokens))
            if self._caches(state):
                if self.limits.chunked_prefill:
                    self._coming.add(state)
                self._scores.give_rest(state)
        state.sent = end = start + count
        if end > held.room:
            self._pages.grow(held, end)
        scored = count if state.next_scored <= start else max(0, end - state.next_scored)
        chunk = Chunk(state.request.id, start, count, scored, held.pages[pages_sent:], [], [])
        if self.limits.stages > 1:
            chunk.token = state.tokens[start]
        step.chunks.append(chunk)

    def _stop_running(self, state: RequestState) -> None:
        del self._running[state.request.id], self._groups.of(state).running[state.request.id]
        if state.on_ranks:
            state.siblings.drop(state.request.id)
            self._coming.remove(state)
            self._dropped.append(state.request.id)
        self._pages.release(state.held)
        state.held, state.awaited, self._unsorted = Held(), None, self._ranked
        state.computed, state.sent, state.on_ranks = 0, 0, False
