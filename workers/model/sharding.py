"""Which part of a model a rank holds: its share of the vocabulary, and of its stage's blocks."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from lockstep.kernels.grid import BLOCK
from lockstep.kernels.interface import TAIL
from lockstep.workers.model.blocks import EXPERT_PARALLEL_KINDS, KINDS
from lockstep.workers.model.blocks.attention import source_of
from lockstep.workers.model.blocks.block import BlockShard, Part, bytes_of, elements_of, norms
from lockstep.workers.model.spec import ModelError, ModelSpec

EMBEDDING = "model.embed_tokens"
LAYER_SCALAR = "layer_scalar"


def _kinds(expert_parallel: bool) -> dict[str, type[BlockShard]]:
    return EXPERT_PARALLEL_KINDS if expert_parallel else KINDS


def _slice_counts(spec: ModelSpec, expert_parallel: bool) -> dict[tuple[str, str], int]:
    """The fewest that a block has, by what it and its pieces are called."""
    counts: dict[tuple[str, str], int] = {}
    for layer in dict.fromkeys(spec.layers):
        for kind in map(_kinds(expert_parallel).__getitem__, layer.blocks):
            count = len(kind.slices(spec.of_layer(layer))) - 1
            counts[kind.name, kind.pieces] = min(count, counts.get((kind.name, kind.pieces), count))
    return counts


def most_ranks(spec: ModelSpec, expert_parallel: bool = False) -> int:
    return min(_slice_counts(spec, expert_parallel).values())


def check_ranks(spec: ModelSpec, ranks: int, expert_parallel: bool = False) -> None:
    if expert_parallel and not spec.mixture:
        raise ModelError("enable_expert_parallel is set, but this model has no experts")
    if 1 <= ranks <= (most := most_ranks(spec, expert_parallel)):
        return
    counts = _slice_counts(spec, expert_parallel).items()
    each = " and ".join(f"its {name} has {count} {pieces}" for (name, pieces), count in counts)
    remedy = ""
    if (otherwise := most_ranks(spec, not expert_parallel)) > most:
        word = "Without" if expert_parallel else "With"
        remedy = f". {word} enable_expert_parallel it allows up to {otherwise}"
    raise ModelError(
        f"tensor_parallel_size is {ranks}, but this model allows 1 to {most}: {each}, and each "
        f"rank needs one of each{remedy}"
    )


def _last_border(spec: ModelSpec) -> int:
    """The last stage must start by here, since a layer cannot read another stage's cache."""
    readers = [at for at, layer in enumerate(spec.layers) if layer.mixer == "shared_attention"]
    return min((source_of(spec, at) for at in readers), default=len(spec.layers) - 1)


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
        borders.append(min(max(even, borders[-1] + 1), _last_border(spec) + 1 - stages + nth))
    return [*borders, total]


def stage_layers(spec: ModelSpec, stages: int, counts: Sequence[int] | None = None) -> list[range]:
    """The layers of each stage of a pipeline: as many as `counts` says, or else equal work."""
    total, border = len(spec.layers), _last_border(spec)
    sharing = f"the last {total - border} layers share keys and values, and must be in one stage"
    if not 1 <= stages <= border + 1:
        raise ModelError(
            f"pipeline_parallel_size is {stages}, but this model allows 1 to {border + 1}: each "
            "stage needs a layer" + f", and {sharing}" * (border + 1 < total)
        )
    if counts is None:
        return [range(*borders) for borders in pairwise(_equal_work(spec, stages))]
    if len(counts) != stages or sum(counts) != total or min(counts) < 1:
        raise ModelError(
            f"pipeline_layers is {list(counts)}, but it must give each of {stages} stages at least "
            f"one layer, and add up to the model's {total}"
        )
    if total - counts[-1] > border:
        raise ModelError(f"pipeline_layers is {list(counts)}, but {sharing}")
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
        self.embeds = self.first or bool(spec.layer_embedding_size)
        kinds = _kinds(expert_parallel)
        alike = {
            layer: [kinds[name](spec.of_layer(layer), rank, ranks) for name in layer.blocks]
            for layer in set(spec.layers)
        }
        self.blocks = [(at, block) for at in layers for block in alike[spec.layers[at]]]
        """Each block with its layer, in the order that they run."""
        # Equal on every rank, for the all-gather. The last ones are padded.
        self.vocab_width = -(-spec.vocab_size // ranks)
        self.vocab_start = rank * self.vocab_width

    @property
    def lm_head(self) -> str:
        return EMBEDDING if self.spec.tied_embeddings else "lm_head"

    def _outside_blocks(self) -> dict[str, Part]:
        spec = self.spec
        vocab = slice(self.vocab_start, self.vocab_start + self.vocab_width)
        table = Part((spec.vocab_size, spec.hidden_size), (vocab,), (0, spec.hidden_size))
        parts = {f"{EMBEDDING}.weight": table} if self.embeds else {}
        if spec.layer_scalars:
            parts |= {layer_prefix(layer) + LAYER_SCALAR: Part((1,)) for layer in self.layers}
        if self.last:
            parts |= norms(spec.hidden_size, "model.norm") | {f"{self.lm_head}.weight": table}
        return parts

    def parts(self) -> dict[str, Part]:
        """Every tensor that it needs, by its name in a checkpoint."""
        parts = self._outside_blocks()
        for layer, block in self.blocks:
            parts |= {layer_prefix(layer) + name: part for name, part in block.parts().items()}
        return parts

    @property
    def weight_bytes(self) -> int:
        """Unquantised weights count as bf16."""
        in_layers = sum(block.weight_bytes(layer_prefix(layer)) for layer, block in self.blocks)
        return bytes_of(self._outside_blocks(), self.spec) + in_layers

    @property
    def active_weights(self) -> int:
        """How many, without the experts that a token does not choose."""
        in_layers = sum(block.active_elements for _, block in self.blocks)
        return elements_of(self._outside_blocks()) + in_layers

    def kv_bytes_per_token(self, arithmetic: int) -> int:
        """Of all layers with keys and values, whatever their windows."""
        kept = (block.cells(self.spec.layers[layer]) for layer, block in self.blocks)
        return sum(own.nbytes(arithmetic) for own in kept if own and not own.recurrent) // BLOCK

    @property
    def wire_bytes_per_token(self) -> int:
        """What a rank puts into the collectives for one generated token, in a small step."""
        if self.ranks == 1:
            return 0
        sums = len(self.blocks) * (self.spec.hidden_size + TAIL) * 8
        return sums + 4 * (self.spec.hidden_size + self.vocab_width * self.last)


def layer_prefix(layer: int) -> str:
    return f"model.layers.{layer}."
