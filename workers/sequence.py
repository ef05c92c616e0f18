"""What a rank keeps of a running request, and how that becomes the sampler's arguments."""

import math
from collections.abc import Iterable
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.sampling import EDIT, ROW, SampleBatch
from lockstep.scheduler.messages import Admission, Chunk
from lockstep.scheduler.seeds import prompt_key


class Sequence:
    """All of it follows from the request's tokens, so a new rank can take over at any point."""

    def __init__(self, admission: Admission, width: int) -> None:
        self.sampling = sampling = admission.sampling
        self.prompt_length = admission.prompt_length
        self.tokens = admission.tokens[: self.prompt_length]
        self.blocks: list[int] = []
        self.known = len(admission.tokens)  # Tokens from here on are drafts.
        self.settings = (
            sampling.seed,
            prompt_key(self.tokens) if sampling.temperature else 0,
            0 if sampling.top_p == 1 else math.ceil(Fraction(sampling.top_p) * (1 << 64)),
            math.ceil(sampling.min_p * (1 << 40)),
            sampling.temperature,
            sampling.repetition_penalty,
            sampling.frequency_penalty,
            sampling.presence_penalty,
        )

        self.mask: NDArray[np.uint32] | None = None
        if sampling.allowed_token_ids is not None:
            allowed = np.zeros(-(-width // 32) * 32, np.bool_)
            allowed[list(sampling.allowed_token_ids)] = True
            self.mask = np.packbits(allowed, bitorder="little").view(np.uint32)

        repeats = sampling.repetition_penalty != 1
        self._penalised = bool(repeats or sampling.frequency_penalty or sampling.presence_penalty)
        biases, seen = dict(sampling.logit_bias), dict.fromkeys(self.tokens if repeats else ())
        self._in_prompt = seen
        self._edit_of = {token: at for at, token in enumerate(biases | seen)}
        self._edits = np.array([(t, biases.get(t, 0), t in seen, 0) for t in self._edit_of], EDIT)
        for token in admission.tokens[self.prompt_length :]:
            self.append(token)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if self._penalised:
            at = self._edit_of.setdefault(token, len(self._edit_of))
            if at == len(self._edits):
                self._edits = np.concatenate([self._edits, np.zeros(max(at, 64), EDIT)])
            _, bias, _, count = self._edits.item(at)
            self._edits[at] = (token, bias, 1, count + 1)

    def settle(self, drawn: list[int]) -> None:
        """Replace the drafts with what was drawn."""
        while len(self.tokens) > self.known:
            token = self.tokens.pop()
            if self._penalised:
                _, bias, _, count = self._edits.item(at := self._edit_of[token])
                self._edits[at] = (token, bias, count > 1 or token in self._in_prompt, count - 1)
        for token in drawn:
            self.append(token)
        self.known = len(self.tokens)

    def mask_for(self, chunk: Chunk, nth_draw: int) -> NDArray[np.uint32] | None:
        if not chunk.masks:
            return self.mask
        grammar = np.frombuffer(chunk.masks[nth_draw], np.uint32)
        return grammar if self.mask is None else grammar & self.mask

    @property
    def edits(self) -> NDArray[np.void]:
        return self._edits[: len(self._edit_of)]

    def bans(self) -> list[int]:
        """The tokens that may not come next."""
        sampling, generated = self.sampling, len(self.tokens) - self.prompt_length
        early = generated < sampling.min_tokens
        banned = [*sampling.eos_token_ids, *sampling.stop_token_ids] if early else []
        for *start, last in sampling.bad_words:
            if len(start) <= generated and self.tokens[len(self.tokens) - len(start) :] == start:
                banned.append(last)
        return banned

    def alternatives(self, position: int) -> int:
        """How many to report for the token after `position`, or -1 for not even its rank."""
        in_prompt = position + 1 < self.prompt_length
        asked = self.sampling.prompt_logprobs if in_prompt else self.sampling.logprobs
        return -1 if asked is None else min(asked, self.sampling.vocabulary)


def sample_batch(rows: Iterable[tuple[Sequence, Chunk, int]], width: int) -> SampleBatch:
    """At each position, score the next token if it is known, or else draw it.

    Drafts are appended to their sequences as they are reached, for `settle` to take back.
    """
    settings, edits = [], []
    masks: list[NDArray[np.uint32]] = []
    bans: list[int] = []
    edit_count = 0
    for sequence, chunk, position in rows:
        edits_begin, bans_begin, mask, target = edit_count, len(bans), -1, -1
        if (nth_draw := position + 1 - sequence.known) < 0:
            target = sequence.tokens[position + 1]
        else:
            if nth_draw:
                sequence.append(chunk.drafts[nth_draw - 1])
            edits.append(sequence.edits.tobytes())
            edit_count += len(sequence.edits)
            bans += sequence.bans()
            if (allowed := sequence.mask_for(chunk, nth_draw)) is not None:
                mask = len(masks)
                masks.append(allowed)
        index = max(0, position + 1 - sequence.prompt_length)
        settings.append(
            (
                *sequence.settings,
                *(index, sequence.sampling.top_k, target, sequence.alternatives(position)),
                *(sequence.sampling.vocabulary, mask),
                *(edits_begin, edit_count, bans_begin, len(bans)),
            )
        )
    return SampleBatch(
        np.array(settings, ROW),
        np.frombuffer(b"".join(edits), EDIT),
        np.array(bans, np.int32),
        np.array(masks, np.uint32).reshape(len(masks), -(-width // 32)),
    )
