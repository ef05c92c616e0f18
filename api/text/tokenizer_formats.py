"""Builds a tokenizer from the files that some models have in place of `tokenizer.json`.

transformers converts these too, and differently from one version to the next.
"""

import base64
import json
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from lockstep.api.text.tokenizer import byte_level_alphabet

_SPACE = "▁"
_EARLY_TEKKEN_MARKERS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
"""The special tokens, by id, of a `tekken.json` that lists none."""


def _merges(pieces: list[str]) -> list[tuple[str, str]]:
    """Every way to join two pieces into a third. `pieces` has the first to be joined first."""
    known = set(pieces)
    halves = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    return [pair for pair in halves if pair[0] in known and pair[1] in known]


def _frame(tokenizer: Tokenizer, settings: Mapping[str, Any], bos: int, eos: int) -> None:
    """These formats leave it to `tokenizer_config.json` whether a text gets a BOS and an EOS."""
    before = [bos] if settings.get("add_bos_token", True) and bos >= 0 else []
    after = [eos] if settings.get("add_eos_token") and eos >= 0 else []
    names = {token: str(tokenizer.id_to_token(token)) for token in before + after}
    tokenizer.post_processor = TemplateProcessing(
        single=[*map(names.__getitem__, before), "$A", *map(names.__getitem__, after)],
        special_tokens=[(name, token) for token, name in names.items()],
    )


def from_tekken(content: bytes, settings: Mapping[str, Any]) -> Tokenizer:
    """Mistral's format: special tokens, then byte strings in the order in which they are joined."""
    tekken = json.loads(content)
    config = tekken["config"]
    reserved, size = config["default_num_special_tokens"], config["default_vocab_size"]
    markers = [marker["token_str"] for marker in tekken.get("special_tokens") or ()]
    markers = markers or _EARLY_TEKKEN_MARKERS.split()
    markers += [f"<SPECIAL_{token}>" for token in range(len(markers), reserved)]
    letters = {byte: letter for letter, byte in byte_level_alphabet().items()}
    pieces = [
        base64.b64decode(entry["token_bytes"]).decode("latin-1").translate(letters)
        for entry in tekken["vocab"][: size - reserved]
    ]
    ids = {piece: token for token, piece in enumerate(markers + pieces)}
    tokenizer = Tokenizer(models.BPE(ids, _merges(pieces), ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(config["pattern"]), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(marker, normalized=False) for marker in markers])
    _frame(tokenizer, settings, ids["<s>"], ids["</s>"])
    return tokenizer


def from_sentencepiece(content: bytes, settings: Mapping[str, Any]) -> Tokenizer:
    from sentencepiece import sentencepiece_model_pb2

    schema: Any = sentencepiece_model_pb2
    proto = schema.ModelProto.FromString(content)
    trained, cleaning, kinds = proto.trainer_spec, proto.normalizer_spec, proto.SentencePiece
    if trained.model_type != trained.BPE:
        raise ValueError("it is not a BPE model; convert it to a tokenizer.json")
    # A fine-tune may have renamed pieces that were kept spare.
    renamed = settings.get("added_tokens_decoder") or {}
    names = [renamed.get(str(i), {}).get("content", p.piece) for i, p in enumerate(proto.pieces)]
    joined = sorted((p for p in proto.pieces if p.type == kinds.NORMAL), key=lambda p: -p.score)
    ids = {name: token for token, name in enumerate(names)}
    tokenizer = Tokenizer(
        models.BPE(
            ids,
            _merges([piece.piece for piece in joined if piece.piece in ids]),
            unk_token=names[trained.unk_id],
            fuse_unk=True,
            byte_fallback=trained.byte_fallback,
        )
    )

    steps: list[Any] = []
    if cleaning.precompiled_charsmap:
        steps.append(normalizers.Precompiled(cleaning.precompiled_charsmap))
    if cleaning.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) "), ""))
    prefixed = cleaning.add_dummy_prefix and settings.get("add_prefix_space") is not False
    if prefixed and settings.get("legacy") is False:  # No space is put after a special token.
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
    elif prefixed:
        steps.append(normalizers.Prepend(_SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    spelling = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*spelling, decoders.Strip(" ", int(prefixed), 0)])

    whole = []  # pieces that are never split or joined
    for token, (name, piece) in enumerate(zip(names, proto.pieces, strict=True)):
        if str(token) in renamed or piece.type not in (kinds.NORMAL, kinds.BYTE, kinds.UNUSED):
            special = renamed.get(str(token), {}).get("special", piece.type != kinds.USER_DEFINED)
            whole.append(AddedToken(name, special=special, normalized=_SPACE in name))
    tokenizer.add_tokens(whole)
    _frame(tokenizer, settings, trained.bos_id, trained.eos_id)
    return tokenizer
