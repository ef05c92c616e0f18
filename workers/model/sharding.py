"""Which part of a model a rank holds: its share of the vocabulary, and of its stage's blocks."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from lockstep.kernels.interface import TAIL
from lockstep.workers.model.blocks import EXPERT_PARALLEL_KINDS, KINDS
from lockstep.workers.model.blocks.block import BlockShard, Part, bytes_of, elements_of, norms
from lockstep.workers.model.spec import ModelError, ModelSpec

EMBEDDING = "model.embed_tokens"


def _kinds(spec: ModelSpec, expert_parallel: bool) -> dict[str, type[BlockShard]]:
    kinds = EXPERT_PARALLEL_KINDS if expert_parallel else KINDS
    return {name: kinds[name] for layer in spec.layers for name in layer.blocks}


def _slice_counts(spec: ModelSpec, expert_parallel: bool) -> dict[type[BlockShard], int]:
    return {kind: len(kind.slices(spec)) - 1 for kind in _kinds(spec, expert_parallel).values()}


def most_ranks(spec: ModelSpec, expert_parallel: bool = False) -> int:
    return min(_slice_counts(spec, expert_parallel).values())


def check_ranks(spec: ModelSpec, ranks: int, expert_parallel: bool = False) -> None:
    if expert_parallel and not spec.mixture:
        raise ModelError("enable_expert_parallel is set, but this model has no experts")
    if 1 <= ranks <= (most := most_ranks(spec, expert_parallel)):
        return
    counts = _slice_counts(spec, expert_parallel).items()
    each = " and ".join(f"its {kind.name} has {count} {kind.pieces}" for kind, count in counts)
    remedy = ""
    if (otherwise := most_ranks(spec, not expert_parallel)) > most:
        word = "Without" if expert_parallel else "With"
        remedy = f". {word} enable_expert_parallel it allows up to {otherwise}"
    raise ModelError(
        f"tensor_parallel_size is {ranks}, but this model allows 1 to {most}: {each}, and each "
        f"rank needs one of each{remedy}"
    )


def _equal_work(spec: ModelSpec, stages: int) -> list[int]:
    """Where each stage starts, and the end. Of a layer's experts, only a token's own are work."""
    total = len(spec.layers)
    work = np.zeros(total + 1)
    for layer, block in Shard(spec).blocks:
        work[layer + 1 :] += block.active_elements
    # The last stage has the LM head. It counts half, since a prompt's rows mostly skip it.
    each, borders = (work[-1] + spec.vocab_size * spec.hidden_size / 2) / stages, [0]
    for nth in range(1, stages):
        even = round(float(np.interp(each * nth, work, range(total + 1))))
        borders.append(min(max(even, borders[-1] + 1), total - stages + nth))
    return [*borders, total]


def stage_layers(spec: ModelSpec, stages: int, counts: Sequence[int] | None = None) -> list[range]:
    """The layers of each stage of a pipeline: as many as `counts` says, or else equal work."""
    total = len(spec.layers)
    if not 1 <= stages <= total:
        raise ModelError(
            f"pipeline_parallel_size is {stages}, but this model allows 1 to {total}: each stage "
            "needs a layer"
        )
    if counts is None:
        return [range(*borders) for borders in pairwise(_equal_work(spec, stages))]
    if len(counts) != stages or sum(counts) != total or min(counts) < 1:
        raise ModelError(
            f"pipeline_layers is {list(counts)}, but it must give each of {stages} stages at least "
            f"one layer, and add up to the model's {total}"
        )
    return [range(*borders) for borders in pairwise(accumulate(counts, initial=0))]


class Shard:
    def __init__(
        self,
        spec: ModelSpec,
        rank: int = 0,
        ranks: int = 1,
        layers: range | None = None,
        expert_parallel: bool = False,
    ) -> None:
        """`layers` are those of its stage of a pipeline."""
        check_ranks(spec, ranks, expert_parallel)
        self.spec, self.rank, self.ranks, self.expert_parallel = spec, rank, ranks, expert_parallel
        self.layers = layers = layers or range(len(spec.layers))
        self.first, self.last = layers.start == 0, layers.stop == len(spec.layers)
        kinds = {
            name: kind(spec, rank, ranks) for name, kind in _kinds(spec, expert_parallel).items()
        }
        self.blocks = [(at, kinds[name]) for at in layers for name in spec.layers[at].blocks]
        """Each block with its layer, in the order that they run."""
        # Equal on every rank, for the all-gather. The last ones are padded.
        self.vocab_width = -(-spec.vocab_size // ranks)
        self.vocab_start = rank * self.vocab_width

    @property
    def lm_head(self) -> str:
        return EMBEDDING if self.spec.tied_embeddings else "lm_head"

    def _outside_layers(self) -> dict[str, Part]:
        spec = self.spec
        vocab = slice(self.vocab_start, self.vocab_start + self.vocab_width)
        table = Part((spec.vocab_size, spec.hidden_size), (vocab,), (0, spec.hidden_size))
        parts = {f"{EMBEDDING}.weight": table} if self.first else {}
        if self.last:
            parts |= norms(spec.hidden_size, "model.norm") | {f"{self.lm_head}.weight": table}
        return parts

    def parts(self) -> dict[str, Part]:
        """Every tensor that it needs, by its name in a checkpoint."""
        parts = self._outside_layers()
        for layer, block in self.blocks:
            parts |= {layer_prefix(layer) + name: part for name, part in block.parts().items()}
        return parts

    @property
    def weight_bytes(self) -> int:
        """Unquantised weights count as bf16."""
        in_layers = sum(block.weight_bytes(layer_prefix(layer)) for layer, block in self.blocks)
        return bytes_of(self._outside_layers(), self.spec) + in_layers

    @property
    def active_weights(self) -> int:
        """How many, without the experts that a token does not choose."""
        in_layers = sum(block.active_elements for _, block in self.blocks)
        return elements_of(self._outside_layers()) + in_layers

    def kv_bytes_per_token(self, arithmetic: int) -> int:
        return sum(block.cache_bytes_per_token(arithmetic) for _, block in self.blocks)

    @property
    def wire_bytes_per_token(self) -> int:
        """What a rank puts into the collectives for one generated token, in a small step."""
        if self.ranks == 1:
            return 0
        sums = len(self.blocks) * (self.spec.hidden_size + TAIL) * 8
        return sums + 4 * (self.spec.hidden_size + self.vocab_width * self.last)


def layer_prefix(layer: int) -> str:
    return f"model.layers.{layer}."
