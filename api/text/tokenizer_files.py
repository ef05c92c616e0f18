"""Loads a model's tokenizer as its files define it, whatever the version of transformers.

`AutoTokenizer` rebuilds a tokenizer by the rules of a class, and those change between versions.
Here the `tokenizers` library reads `tokenizer.json`, and transformers only wraps the result.
"""

import gc
import hashlib
import io
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lockstep.api.identity import digest
from lockstep.api.text.tokenizer import Tokenizer
from lockstep.cluster.model import Model, ModelError, ModelSource, read_bytes
from lockstep.cluster.settings import Settings

_FORMATS = ("tokenizer.json", "tekken.json", "tokenizer.model", "vocab.json")
_MORE_TEMPLATES = "additional_chat_templates"
_PASSED_ON = (
    "clean_up_tokenization_spaces",
    "model_input_names",
    "model_max_length",
    "padding_side",
    "split_special_tokens",
    "truncation_side",
)
_USUAL_ROLES = {
    ("llama", "mistral"): {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    ("gemma",): {"bos": "<bos>", "eos": "<eos>", "unk": "<unk>", "pad": "<pad>"},
    ("qwen",): dict.fromkeys(["eos", "unk", "pad"], "<|endoftext|>"),
    ("gpt2",): dict.fromkeys(["bos", "eos", "unk"], "<|endoftext|>"),
}
"""Special tokens that a config need not name, by how its class or the model's type begins."""


@contextmanager
def _loading(what: object) -> Iterator[None]:
    # Importing transformers makes many lasting objects. Searching them for garbage takes a second.
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # transformers and tokenizers raise many kinds for a bad file.
        cause = (str(error).strip().splitlines() or [""])[0]
        raise ModelError(
            f"cannot load the tokenizer of {what}: {type(error).__name__}: {cause}"
        ) from error
    finally:
        if collecting:
            gc.enable()


def _settings(source: ModelSource) -> dict[str, Any]:
    """`tokenizer_config.json`, with what older models keep in two more files."""
    settings = source.json("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= source.json("special_tokens_map.json", vital="eos_token" not in settings)
        added = source.json("added_tokens.json", vital=False)
        settings["added_tokens_decoder"] = {str(i): {"content": t} for t, i in added.items()}
    return settings


def _template(source: ModelSource, settings: dict[str, Any]) -> Any:
    """Its text, or several by name. Files come before the config's field."""
    in_config = settings.get("chat_template")
    if (default := source.file("chat_template.jinja", vital=not in_config)) is None:
        return in_config
    others = list(Path(source.name, _MORE_TEMPLATES).glob("*.jinja")) if source.is_folder else []
    if not others and (tools := source.file(f"{_MORE_TEMPLATES}/tool_use.jinja", vital=False)):
        others = [tools]
    texts = {}
    for name, path in ({"default": default} | {path.stem: path for path in others}).items():
        with _loading(path):
            texts[name] = io.TextIOWrapper(io.BytesIO(read_bytes(path)), "utf-8-sig").read()
    return texts if others else texts["default"]


def _from_vocabulary(source: ModelSource, vocabulary: bytes, settings: dict[str, Any]) -> str:
    """`vocab.json` and `merges.txt` do not say how text is split. Only transformers knows."""
    from transformers import AutoTokenizer

    if (merges := source.file("merges.txt")) is None:
        raise ModelError(f"{source.name!r} has a vocab.json and no merges.txt")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.json").write_bytes(vocabulary)
        Path(folder, "merges.txt").write_bytes(read_bytes(merges))
        Path(folder, "config.json").write_text(json.dumps(source.json("config.json")))
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return str(loaded.backend_tokenizer.to_str())


def _backend(source: ModelSource, path: Path, settings: dict[str, Any]) -> tuple[Any, str]:
    """With a digest of the very bytes that it was made from."""
    import tokenizers

    from lockstep.api.text.tokenizer_formats import from_sentencepiece, from_tekken

    content = read_bytes(path)
    if convert := {"tekken.json": from_tekken, "tokenizer.model": from_sentencepiece}.get(
        path.name
    ):
        backend = convert(content, settings)
        flags = ("add_bos_token", "add_eos_token", "add_prefix_space", "legacy")
        return backend, digest([hashlib.sha256(content).hexdigest(), *map(settings.get, flags)])
    if path.name == "vocab.json":
        content = _from_vocabulary(source, content, settings).encode()
    backend = tokenizers.Tokenizer.from_str(content.decode(json.detect_encoding(content)))
    # Left over from training, these would cut or pad a prompt, or split it at random.
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return backend, hashlib.sha256(content).hexdigest()


def _special_tokens(backend: Any, settings: dict[str, Any], kind: str) -> dict[str, Any]:
    """As arguments of transformers. A token that `tokenizer.json` lacks is added to `backend`."""
    from tokenizers import AddedToken

    def text(token: Any) -> Any:
        return token["content"] if isinstance(token, dict) else token

    extra = settings.get("extra_special_tokens") or {}
    named = {k: v for k, v in settings.items() if k.endswith("_token") and not k.startswith("add_")}
    named |= extra if isinstance(extra, dict) else {}
    for kinds, usual in _USUAL_ROLES.items():
        for role, token in usual.items() if kind.lower().startswith(kinds) else ():
            if backend.token_to_id(token) is not None:
                named.setdefault(f"{role}_token", token)
    roles = {role: text(token) for role, token in named.items() if isinstance(token, str | dict)}
    others = extra if extra and isinstance(extra, list) else None
    others = list(map(text, others or settings.get("additional_special_tokens") or ()))

    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    added = settings.get("added_tokens_decoder") or {}
    for fields in (added[token] for token in sorted(added, key=int)):
        if fields["content"] not in known:
            special = fields["content"] in (*roles.values(), *others)
            usual_flags = {"special": special, "normalized": not special}
            flags = {k: v for k, v in fields.items() if isinstance(v, bool)}
            backend.add_tokens([AddedToken(fields["content"], **usual_flags | flags)])
    return roles | {"extra_special_tokens": others}


def read_tokenizer(source: ModelSource, **options: Any) -> Tokenizer:
    settings = _settings(source)
    template = _template(source, settings)
    if (path := source.first_of(*_FORMATS)) is None:
        raise ModelError(
            f"{source.name!r} has no tokenizer ({', '.join(_FORMATS)}); name one with `tokenizer`"
        )
    kind = settings.get("tokenizer_class") or source.json("config.json", False).get("model_type")
    with _loading(path):
        from transformers import TokenizersBackend

        backend, content = _backend(source, path, settings)
        kind = "mistral" if path.name == "tekken.json" else str(kind)
        arguments = _special_tokens(backend, settings, kind)
        arguments |= {name: settings[name] for name in _PASSED_ON if settings.get(name) is not None}
        if not isinstance(arguments.get("model_max_length"), int | float):
            arguments.pop("model_max_length", None)  # It limits nothing, and would fail each text.
        hf = TokenizersBackend(
            tokenizer_object=backend, **{"chat_template": template} | arguments | options
        )
    hf.name_or_path = source.name  # Given it earlier, transformers may ask the Hub about it.
    added = [(i, token.content, token.special) for i, token in hf.added_tokens_decoder.items()]
    roles = {role: token for role, token in arguments.items() if role.endswith("_token")}
    flags = [bool(hf.split_special_tokens), bool(hf.clean_up_tokenization_spaces)]
    whole = digest([content, sorted(added), roles, sorted(hf.all_special_ids), flags])
    return Tokenizer(hf, whole, path.parent)


def _find(name: str, revision: str | None, download_dir: str | None) -> ModelSource:
    marks = ("tokenizer_config.json", *_FORMATS)
    return ModelSource.find(name, revision, download_dir, marks)


def tokenizer_source(settings: Settings, model: Model) -> ModelSource:
    if (settings.tokenizer or settings.model) == settings.model and not settings.tokenizer_revision:
        return model.source
    name = settings.tokenizer or settings.model
    return _find(name, settings.tokenizer_revision, settings.download_dir)


def load_tokenizer(settings: Settings, model: Model) -> Tokenizer:
    return read_tokenizer(tokenizer_source(settings, model))


def get_tokenizer(
    tokenizer_name: str | Path,
    tokenizer_mode: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    download_dir: str | None = None,
    **options: Any,
) -> Any:
    """transformers' tokenizer, as an engine loads it. Code from a repository is never run."""
    return read_tokenizer(_find(str(tokenizer_name), revision, download_dir), **options).hf
