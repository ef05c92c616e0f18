"""What a scheduler has to hand out."""

from msgspec import Struct

from lockstep.scheduler.cache.kinds import Kind, pages_for, positions_in
from lockstep.scheduler.drafts import Speculation

_LONGEST_STAGE_STEP = 32  # times `full_rows`


class Limits(Struct, frozen=True):
    pages: int
    block_size: int
    max_requests: int
    token_budget: int
    chunked_prefill: bool = True
    prefix_caching: bool = True
    speculation: Speculation | None = None
    share: int | None = None  # the tokens of a step for groups that want more than another does
    stages: int = 1  # of the pipeline
    ahead: bool = False  # With one stage: schedule each step while the one before it runs.
    full_rows: int | None = None
    """From about this many rows on, a step's time grows with its rows. Cutting such steps finer
    then costs little, so a pipeline keeps one more than stages, to hide its links' delay."""
    kinds: tuple[Kind, ...] = (Kind(),)

    @property
    def steps_in_flight(self) -> int:
        return self.stages + bool(self.ahead if self.stages == 1 else self.full_rows)

    @property
    def step_budget(self) -> int:
        """A pipeline's steps share the budget. Short ones fill it sooner."""
        if self.stages == 1:
            return self.token_budget
        share = max(self.token_budget // self.stages, 1)
        return min(share, _LONGEST_STAGE_STEP * self.full_rows) if self.full_rows else share

    @property
    def longest_chunk(self) -> int | None:
        return self.step_budget if self.chunked_prefill else None

    @property
    def positions(self) -> int:
        """Of the longest request that the cache has room for."""
        return positions_in(self.kinds, self.block_size, self.pages, self.longest_chunk)

    def refusal(self, prompt_length: int, max_tokens: int) -> str | None:
        """Why such a request could not finish even with the whole pool, if it could not."""
        # The last token is drawn but never computed.
        needed = prompt_length + max_tokens - 1
        if pages_for(self.kinds, self.block_size, needed, self.longest_chunk) <= self.pages:
            return None
        return (
            f"a prompt of {prompt_length} tokens with up to {max_tokens} more needs {needed} "
            f"positions, and the KV cache has {self.positions}; lower max_tokens or raise "
            "kv_cache_memory_bytes"
        )
