"""What a rank keeps of a running request, and how that becomes the sampler's arguments."""

import math
from collections.abc import Iterable
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.sampling import EDIT, ROW, SampleBatch
from lockstep.scheduler.messages import Admission
from lockstep.scheduler.seeds import prompt_key


class Sequence:
    """All of it follows from the request's tokens, so a new rank can take over at any point."""

    def __init__(self, admission: Admission, width: int) -> None:
        self.sampling = sampling = admission.sampling
        self.prompt_length = admission.prompt_length
        self.tokens = admission.tokens[: self.prompt_length]
        self.blocks: list[int] = []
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


def sample_batch(rows: Iterable[tuple[Sequence, int]], width: int) -> SampleBatch:
    """For each sequence and position: score the next token if it is known, or else draw it."""
    settings, edits, masks = [], [], []
    bans: list[int] = []
    edit_count = 0
    for sequence, position in rows:
        edits_begin, bans_begin, mask, target = edit_count, len(bans), -1, -1
        if position + 1 < len(sequence.tokens):
            target = sequence.tokens[position + 1]
        else:
            edits.append(sequence.edits.tobytes())
            edit_count += len(sequence.edits)
            bans += sequence.bans()
            if sequence.mask is not None:
                mask = len(masks)
                masks.append(sequence.mask)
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
