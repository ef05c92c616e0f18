"""Which part of a model a rank holds: its share of the vocabulary, and of its stage's blocks."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from lockstep.kernels.interface import TAIL
from lockstep.workers.model.blocks import KINDS
from lockstep.workers.model.blocks.block import BlockShard, Part, norms
from lockstep.workers.model.spec import ModelError, ModelSpec

EMBEDDING = "model.embed_tokens"


def _kinds(spec: ModelSpec) -> dict[str, type[BlockShard]]:
    return {name: KINDS[name] for layer in spec.layers for name in layer.blocks}


def _slice_counts(spec: ModelSpec) -> dict[str, int]:
    return {kind.name: len(kind.slices(spec)) - 1 for kind in _kinds(spec).values()}


def most_ranks(spec: ModelSpec) -> int:
    return min(_slice_counts(spec).values())


def check_ranks(spec: ModelSpec, ranks: int) -> None:
    if not 1 <= ranks <= most_ranks(spec):
        counts = " and ".join(f"its {n} has {c} slices" for n, c in _slice_counts(spec).items())
        raise ModelError(
            f"tensor_parallel_size is {ranks}, but this model allows 1 to {most_ranks(spec)}: "
            f"{counts}, and each rank needs one of each"
        )


def stage_layers(spec: ModelSpec, stages: int, counts: Sequence[int] | None = None) -> list[range]:
    """The layers of each stage of a pipeline: as many as `counts` says, or else equal work."""
    total = len(spec.layers)
    if not 1 <= stages <= total:
        raise ModelError(
            f"pipeline_parallel_size is {stages}, but this model allows 1 to {total}: each stage "
            "needs a layer"
        )
    if counts is None:
        # The last stage has the LM head. It counts half, since a prompt's rows mostly skip it.
        in_layers = sum(part.elements for _, b in Shard(spec).blocks for part in b.parts().values())
        work = total * (1 + spec.vocab_size * spec.hidden_size / 2 / in_layers)
        ends = [min(round(work * nth / stages), total - stages + nth) for nth in range(1, stages)]
        return [range(*borders) for borders in pairwise([0, *ends, total])]
    if len(counts) != stages or sum(counts) != total or min(counts) < 1:
        raise ModelError(
            f"pipeline_layers is {list(counts)}, but it must give each of {stages} stages at least "
            f"one layer, and add up to the model's {total}"
        )
    return [range(*borders) for borders in pairwise(accumulate(counts, initial=0))]


class Shard:
    def __init__(
        self, spec: ModelSpec, rank: int = 0, ranks: int = 1, layers: range | None = None
    ) -> None:
        """`layers` are those of its stage of a pipeline."""
        check_ranks(spec, ranks)
        self.spec, self.rank, self.ranks = spec, rank, ranks
        self.layers = layers = layers or range(len(spec.layers))
        self.first, self.last = layers.start == 0, layers.stop == len(spec.layers)
        kinds = {name: kind(spec, rank, ranks) for name, kind in _kinds(spec).items()}
        self.blocks = [(at, kinds[name]) for at in layers for name in spec.layers[at].blocks]
        """Each block with its layer, in the order that they run."""
        # Equal on every rank, for the all-gather. The last ones are padded.
        self.vocab_width = -(-spec.vocab_size // ranks)
        self.vocab_start = rank * self.vocab_width

    @property
    def lm_head(self) -> str:
        return EMBEDDING if self.spec.tied_embeddings else "lm_head"

    def parts(self) -> dict[str, Part]:
        """Every tensor that it needs, by its name in a checkpoint."""
        spec = self.spec
        vocab = slice(self.vocab_start, self.vocab_start + self.vocab_width)
        table = Part((spec.vocab_size, spec.hidden_size), (vocab,))
        parts = {f"{EMBEDDING}.weight": table} if self.first else {}
        if self.last:
            parts |= norms(spec.hidden_size, "model.norm") | {f"{self.lm_head}.weight": table}
        for layer, block in self.blocks:
            parts |= {layer_prefix(layer) + name: part for name, part in block.parts().items()}
        return parts

    @property
    def weight_bytes(self) -> int:
        return 2 * sum(part.elements for part in self.parts().values())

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
