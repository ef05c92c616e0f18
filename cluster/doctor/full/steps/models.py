"""Checkpoints made from a seed, and what transformers makes of them."""

import itertools
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lockstep.cluster.doctor.full.case import Context
from lockstep.kernels import bf16
from lockstep.kernels.checks.findings import Finding
from lockstep.kernels.gpu.device import Gpu
from lockstep.workers.loading.layouts import Layouts
from lockstep.workers.loading.source import ModelSource
from lockstep.workers.loading.synthetic import MadeUpWeights
from lockstep.workers.model.families import read_config
from lockstep.workers.model.spec import ModelSpec

_ROOM = 1.5  # Lockstep rounds less often than transformers does in bf16, but both errors are noisy.


def shape(
    vocabulary: int, hidden: int, inner: int, layers: int, heads: int, kv_heads: int, head_dim: int
) -> dict[str, Any]:
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": 4096,
        "pad_token_id": 0,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }


def _save_by_transformers(config: dict[str, Any], spec: ModelSpec, folder: Path) -> None:
    """Each family packs its experts in a way of its own, and transformers reads only that."""
    import transformers

    transformers.logging.disable_progress_bar()
    auto: Any = transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(**config), dtype=torch.float32)
    state, made = model.state_dict(), MadeUpWeights(spec).tensors
    if "lm_head.weight" not in made:  # It is tied to the embedding.
        del state["lm_head.weight"]
    layouts = Layouts(spec, state)
    for stored_name, tensor in state.items():
        for name, view in layouts.views(stored_name, tensor.numpy()).items():
            view[...] = bf16.widen(made[name])
    model.to(torch.bfloat16).save_pretrained(folder)


def write_model(context: Context, config: dict[str, Any]) -> tuple[ModelSource, ModelSpec]:
    folder, spec = Path(tempfile.mkdtemp(dir=context.folder)), read_config(config)[0]
    if (spec.mixture or spec.layer_embedding_size) and context.mode != "dry":
        _save_by_transformers(config, spec, folder)
        return ModelSource(str(folder), is_folder=True), spec
    (folder / "config.json").write_text(json.dumps(config))
    return MadeUpWeights(spec).write(folder), spec


def write_tokenizer(folder: Path, size: int) -> None:
    """Text becomes one token a byte. Pairs of bytes fill the rest, so any id can be drawn."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    single = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = ["</s>", *single, *map("".join, itertools.product(single, repeat=2))][:size]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@dataclass(frozen=True)
class Scored:
    tokens: list[int]  # a prompt and its answer
    logprobs: list[float]  # of the last tokens


def _logprobs(model: str, kind: torch.dtype, texts: Sequence[Scored]) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    theirs: Any = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=kind, attn_implementation="eager"
    ).to(where := Gpu(0).where)
    logprobs = []
    for text in texts:
        count, tokens = len(text.logprobs), torch.tensor(text.tokens, device=where)
        with torch.no_grad():
            logits = theirs(tokens[None, :-1], logits_to_keep=count).logits[0].float()
        logprobs += logits.log_softmax(-1).gather(1, tokens[-count:, None]).flatten().tolist()
    return np.array(logprobs)


def against_transformers(
    context: Context, model: str, texts: Sequence[Scored], routed: bool = False
) -> Finding:
    """In float32. Its own error in bf16 sets how far we may be from it.

    A `routed` model is judged by the median, since rounding flips a few of its close choices.
    """
    name = "against transformers"
    if context.mode == "dry":
        return Finding(name, False, "nothing was computed")
    wanted, rough = (_logprobs(model, kind, texts) for kind in (torch.float32, torch.bfloat16))
    ours = np.concatenate([text.logprobs for text in texts])
    average, how = (np.median, "median") if routed else (np.mean, "RMS")
    error, their_error = (float(np.sqrt(average((v - wanted) ** 2))) for v in (ours, rough))
    detail = f"{len(ours)} logprobs are {error:.1e} from float32's, and its own in bf16 "
    return Finding(name, error <= _ROOM * their_error, f"{detail}{their_error:.1e} ({how})")
