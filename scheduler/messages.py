"""The plain data that passes between the engine, the driver and the ranks."""

from typing import Literal, TypeAlias

from msgspec import Struct

FinishReason: TypeAlias = Literal["stop", "length", "error", "abort"]
FailureCode: TypeAlias = Literal[
    "overflow",  # the model's activations were not finite
    "nothing_to_draw",  # the sampling parameters mask every token
    "grammar",  # the grammar cannot be followed
    "cache_too_small",  # an answer with no max_tokens outgrew the KV cache
    "crashed_ranks",  # it crashed a group of ranks while running alone
]
LogprobsMode: TypeAlias = Literal[
    "raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"
]


class Sampling(Struct, frozen=True, omit_defaults=True):
    """Checked sampling parameters with nothing left open. Text has become token ids."""

    seed: int  # below 2^64
    max_tokens: int
    vocabulary: int  # ids from here on are padding, and are never drawn
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    eos_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    grammar: str | None = None  # llguidance's
    engine_stops: bool = False  # The engine decides where a stop token ends the answer.
    logprobs_mode: LogprobsMode = "raw_logprobs"


class Request(Struct, omit_defaults=True, gc=False):
    """All that any group of ranks needs in order to continue an answer with the same bits."""

    id: int
    prompt: list[int]
    sampling: Sampling
    cache_salt: str = ""
    output: list[int] = []  # tokens already delivered
    prompt_scored: int = 0  # prompt logprobs already delivered
    claim: list[int] | None = None
    """An answer to check. It is computed as one prefill, without the prefix cache, and the request
    is aborted at the first drawn token that the claim does not have."""
    group: int = 0  # Groups take turns, and share a step fairly.
    # In a message, these stand for what the request before it has. See sharing.py.
    same_prompt: bool = False
    same_lists: bool = False
    priority: int = 0  # Lower numbers go first.


AUDITS = -1
"""The group of the requests that check answers. It takes only a small share of a step."""

LOWEST_PRIORITY = (1 << 63) - 1


class Score(Struct, array_like=True, gc=False):
    """A token and its logprob. The rank and the alternatives are there if they were asked for."""

    token: int
    logprob: float
    rank: int = 0
    alternatives: tuple[tuple[int, float], ...] = ()


class Update(Struct, omit_defaults=True, gc=False):
    """What one step added to a request."""

    request: int
    prompt_scores: list[Score] = []
    scores: list[Score] = []
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    error: str | None = None
    code: FailureCode | None = None  # with an error
    offset: int = 0  # how many scores came before these, the prompt's included
    complete: list[bytes] = []
    """With a grammar and `engine_stops`, an entry for each score. It says whether the grammar
    allows the text to end before each of the token's bytes, and after the last."""
    prefill_seconds: float = 0.0  # with its first token: the time since its first step began
    source: tuple[int, str] | None = None  # for audits: its replica, and that one's group of ranks


class Admission(Struct, array_like=True):
    """Tells the ranks of a request, once each time that it starts to run."""

    request: int
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    sibling: int | None = None  # a running request, whose lists stand for those of `sampling`
    shared: int = 0  # how many of the sibling's first tokens come before `tokens`


GONE = -1
"""In place of a page that a window has left behind."""


class Recurrence(Struct, array_like=True, gc=False):
    """What a chunk does with its request's recurrent state."""

    source: list[int]  # the pages that hold it at the start; none at position 0
    writes: list[tuple[int, list[int]]]  # pages that are to hold it after so many positions
    tokens: list[int] | None = None
    """In a pipeline, those of a chunk that computes right drafts again."""


class Chunk(Struct, array_like=True, gc=False):
    """The positions `start:start + count` of a request.

    Its token may be one that the step before is still drawing, which the ranks then feed forward.
    """

    request: int
    start: int
    count: int
    scored: int  # how many of the last positions need logits
    new_pages: list[int]  # for each block, those of each kind of cache
    drafts: list[int] = []  # guesses at the tokens of the last positions, counted in the above
    masks: list[bytes] = []  # a grammar's, for each position that draws: a set bit allows its token
    token: int | None = None
    """In a pipeline, the token at `start`, since only the last stage knows what it drew."""
    recurrence: Recurrence | None = None


class Step(Struct, array_like=True):
    number: int
    dropped: list[int]  # requests to forget, before those below are admitted
    admitted: list[Admission]
    chunks: list[Chunk]


class Failure(Struct, array_like=True):
    position: int
    cause: Literal["overflow", "nothing to draw"]


class Outcome(Struct, array_like=True, gc=False):
    """What a rank made of a chunk.

    Each score is for the token after a scored position. They end at a failure, or with the first
    drawn token that is not the draft.
    """

    scores: list[Score]
    failure: Failure | None = None
    hidden_digest: int = 0
    logits_digest: int = 0


class Reply(Struct, array_like=True):
    step: int
    outcomes: list[Outcome]
    # In a pipeline, digests of the rows that came from the stage before and went to the next.
    received: int = 0
    sent: int = 0


class Staged(Struct, frozen=True):
    """Where ranks find weights that an update brought. The engine's process holds them."""

    digest: str
    path: str  # on the engine's host
    stamp: tuple[int, ...]  # tells that file from whatever another host has at its path
    address: str = ""  # for other hosts
    key: bytes = b""  # a secret

    def __repr__(self) -> str:
        return f"Staged({self.digest:.16})"


class Holding(Struct, frozen=True):
    """What a rank is to have in memory. It changes only while no request runs."""

    number: int = 0
    staged: Staged | None = None  # or else the weights that the model has
    asleep: bool = False  # with neither weights nor a cache
