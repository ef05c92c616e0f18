"""Which part of a model a rank holds: its share of the vocabulary, and of every block."""

from lockstep.kernels.interface import TAIL
from lockstep.workers.model.blocks import KINDS
from lockstep.workers.model.blocks.block import BlockShard, Part, norms
from lockstep.workers.model.spec import ModelError, ModelSpec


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


class Shard:
    def __init__(self, spec: ModelSpec, rank: int = 0, ranks: int = 1) -> None:
        check_ranks(spec, ranks)
        self.spec, self.rank, self.ranks = spec, rank, ranks
        kinds = {name: kind(spec, rank, ranks) for name, kind in _kinds(spec).items()}
        self.blocks = [
            (index, kinds[name]) for index, layer in enumerate(spec.layers) for name in layer.blocks
        ]
        """Each block with its layer, in the order that they run."""
        # Equal on every rank, for the all-gather. The last ones are padded.
        self.vocab_width = -(-spec.vocab_size // ranks)
        self.vocab_start = rank * self.vocab_width

    def parts(self) -> dict[str, Part]:
        """Every tensor that the model needs, by its name in a checkpoint."""
        spec = self.spec
        vocab = slice(self.vocab_start, self.vocab_start + self.vocab_width)
        table = Part((spec.vocab_size, spec.hidden_size), (vocab,))
        parts = {"model.embed_tokens.weight": table} | norms(spec.hidden_size, "model.norm")
        if not spec.tied_embeddings:
            parts["lm_head.weight"] = table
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
        """What a rank puts into the collectives for one generated token."""
        if self.ranks == 1:
            return 0
        sums = len(self.blocks) * (self.spec.hidden_size + TAIL) * 8
        return sums + 4 * (self.spec.hidden_size + self.vocab_width)


def layer_prefix(layer: int) -> str:
    return f"model.layers.{layer}."
