"""What a rank keeps of a running request, and how that becomes the sampler's arguments."""

import math
from array import array
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.sampling import EDIT, ROW, SampleBatch
from lockstep.scheduler.messages import Admission, Chunk
from lockstep.scheduler.seeds import prompt_key
from lockstep.workers.step.sequence_lists import SequenceLists


class Sequence:
    """All of it follows from the request's tokens, so a new rank can take over at any point."""

    def __init__(self, admission: Admission, width: int, sibling: "Sequence | None" = None) -> None:
        """`sibling` is the one that the admission names."""
        self.sampling = sampling = admission.sampling
        self._lists: SequenceLists = sibling._lists if sibling else SequenceLists(sampling, width)
        tokens = (sibling.tokens[: admission.shared] if sibling else []) + admission.tokens
        self.prompt_length = admission.prompt_length
        self.tokens: list[int] = tokens[: self.prompt_length]
        self.pages = array("i")
        self.known = len(tokens)  # Tokens from here on are drafts.
        self.ranks = sampling.logprobs is not None or sampling.prompt_logprobs is not None
        settings = (
            sampling.seed,
            prompt_key(self.tokens) if sampling.temperature else 0,
            0 if sampling.top_p == 1 else math.ceil(Fraction(sampling.top_p) * (1 << 64)),
            math.ceil(sampling.min_p * (1 << 40)),
            sampling.temperature,
            sampling.repetition_penalty,
            sampling.frequency_penalty,
            sampling.presence_penalty,
            *(0, sampling.top_k, -1, self.alternatives(self.prompt_length), sampling.vocabulary),
            *(-1, 0, 0, 0, 0),
            sampling.logprobs_mode.startswith("processed"),
            sampling.logprobs_mode.endswith("logits"),
        )
        self.row = np.array(settings, ROW).tobytes()
        """The sampler's settings for a draw, but for its index, mask, edits and bans."""

        self._eos = np.array(sampling.eos_token_ids, np.int32).tobytes()
        repeats = sampling.repetition_penalty != 1
        self._penalised = bool(repeats or sampling.frequency_penalty or sampling.presence_penalty)
        # The biases' edits come first. Penalties write to them, and add edits of their own.
        self._edits = self._lists.edits.copy() if self._penalised else self._lists.edits
        self._edit_count = len(self._edits)
        lists = sampling.logit_bias or sampling.bad_words or sampling.allowed_token_ids is not None
        self.plain = not (self._penalised or lists or sampling.min_tokens)
        self._added: dict[int, int] = {}
        self._in_prompt = dict.fromkeys(self.tokens if repeats else ())
        if seen := [self._edit_of(token) for token in self._in_prompt]:
            self._edits["token"][seen], self._edits["seen"][seen] = list(self._in_prompt), 1
        for token in tokens[self.prompt_length :]:
            self.append(token)

    def _edit_of(self, token: int) -> int:
        """Where the token's edit is. If it has none, a blank one is added."""
        if (at := self._lists.edit_of.get(token)) is None:
            at = self._added.setdefault(token, self._edit_count)
        if at == self._edit_count:
            self._edit_count += 1
            if at == len(self._edits):
                more = np.zeros(max(len(self._added), 64), EDIT)
                self._edits = np.concatenate([self._edits, more])
        return at

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if self._penalised:
            at = self._edit_of(token)
            _, bias, _, count = self._edits.item(at)
            self._edits[at] = (token, bias, 1, count + 1)

    def settle(self, drawn: list[int]) -> None:
        """Replace the drafts with what was drawn."""
        while len(self.tokens) > self.known:
            token = self.tokens.pop()
            if self._penalised:
                _, bias, _, count = self._edits.item(at := self._edit_of(token))
                self._edits[at] = (token, bias, count > 1 or token in self._in_prompt, count - 1)
        for token in drawn:
            self.append(token)
        self.known = len(self.tokens)

    def mask_for(self, chunk: Chunk, nth_draw: int) -> NDArray[np.uint32] | None:
        allowed = self._lists.mask
        if not chunk.masks:
            return allowed
        grammar = np.frombuffer(chunk.masks[nth_draw], np.uint32)
        return grammar if allowed is None else grammar & allowed

    @property
    def edits(self) -> NDArray[np.void]:
        return self._edits[: self._edit_count]

    def bans(self, grammar: NDArray[np.uint32] | None) -> bytes:
        """The tokens that may not come next, as int32s."""
        generated = len(self.tokens) - self.prompt_length
        banned = self._lists.bad_endings(self.tokens, generated)
        if generated < self.sampling.min_tokens:
            ends = self._eos + self._lists.stop_token_ids
            # The grammar's end wins over min_tokens.
            banned += [ends] if grammar is None or _allows_other_than(grammar, ends) else []
        return b"".join(banned)

    def alternatives(self, position: int) -> int:
        """How many to report for the token after `position`, or -1 for not even its rank."""
        in_prompt = position + 1 < self.prompt_length
        asked = self.sampling.prompt_logprobs if in_prompt else self.sampling.logprobs
        return -1 if asked is None else min(asked, self.sampling.vocabulary)


def _allows_other_than(mask: NDArray[np.uint32], tokens: bytes) -> bool:
    allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
    allowed[np.frombuffer(tokens, np.int32)] = 0
    return bool(allowed.any())


def sample_batch(rows: list[tuple[Sequence, Chunk, int]], width: int) -> SampleBatch:
    """At each position, score the next token if it is known, or else draw it.

    Drafts are appended to their sequences as they are reached, for `settle` to take back.
    """
    settings = np.frombuffer(bytearray().join([sequence.row for sequence, _, _ in rows]), ROW)
    settings["index"] = [position + 1 - s.prompt_length for s, _, position in rows]
    scored, edits, bans = [], [], []
    masks: list[NDArray[np.uint32]] = []
    own: list[tuple[int, ...]] = []  # the rows that have a mask, edits or bans, and where those are
    edit_count = ban_count = 0
    for row, (sequence, chunk, position) in enumerate(rows):
        if (nth_draw := position + 1 - sequence.known) < 0:
            index = max(0, position + 1 - sequence.prompt_length)
            scored.append(
                (row, index, sequence.tokens[position + 1], sequence.alternatives(position))
            )
        elif chunk.masks or not sequence.plain:
            if nth_draw:
                sequence.append(chunk.drafts[nth_draw - 1])
            allowed = sequence.mask_for(chunk, nth_draw)
            edits.append(sequence.edits.tobytes())
            bans.append(sequence.bans(allowed if chunk.masks else None))
            edits_end, bans_end = edit_count + len(sequence.edits), ban_count + len(bans[-1]) // 4
            mask = -1 if allowed is None else len(masks)
            masks += [] if allowed is None else [allowed]
            own.append((row, mask, edit_count, edits_end, ban_count, bans_end))
            edit_count, ban_count = edits_end, bans_end
    _fill(settings, scored, "index", "target", "alternatives")
    _fill(settings, own, "mask", "edits_begin", "edits_end", "bans_begin", "bans_end")
    return SampleBatch(
        settings,
        np.frombuffer(b"".join(edits), EDIT),
        np.frombuffer(bytearray().join(bans), np.int32),
        np.array(masks, np.uint32).reshape(len(masks), -(-width // 32)),
    )


def _fill(settings: NDArray[np.void], entries: list[Any], *fields: str) -> None:
    """Each entry is a row's number, and its values of the fields."""
    if entries:
        rows, *columns = np.array(entries).T
        for field, column in zip(fields, columns, strict=True):
            settings[field][rows] = column
