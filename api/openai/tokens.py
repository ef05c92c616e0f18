"""vLLM's routes for the tokenizer."""

from array import array
from functools import cache
from itertools import chain
from typing import Any

from lockstep.api.engine import LLMEngine
from lockstep.api.openai.call import Options
from lockstep.api.openai.errors import ApiError
from lockstep.api.openai.prepare import model_name, render
from lockstep.api.openai.requests import Body, Conversation, TokenIds, parse
from lockstep.api.text.chat import resolve_chat_template
from lockstep.api.text.long_text import token_runs


class _Tokenize(Body):
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class TokenizeText(_Tokenize):
    prompt: str


class TokenizeChat(_Tokenize, Conversation):
    pass


class DetokenizeRequest(Body):
    tokens: TokenIds


def tokenize(body: Any, engine: LLMEngine, options: Options) -> dict[str, Any]:
    """The ids that the same prompt or messages would have in a request, however many."""
    request: TokenizeText | TokenizeChat
    if isinstance(body, dict) and body.get("messages") is not None:
        request = parse(TokenizeChat, body, options.max_nesting)
        text, special = render(request, body, engine, options), bool(request.add_special_tokens)
    else:
        request = parse(TokenizeText, body, options.max_nesting)
        text, special = request.prompt, request.add_special_tokens is not False
    model_name(request, engine, options)
    try:
        tokens = array("i", chain.from_iterable(token_runs(engine.text, text, special)))
    except ValueError as error:
        raise ApiError(str(error), "messages") from None
    pieces = (
        map(cache(engine.tokenizer.convert_ids_to_tokens), tokens)
        if request.return_token_strs
        else None
    )
    longest = engine.model_config.max_model_len
    return {"count": len(tokens), "max_model_len": longest, "tokens": tokens, "token_strs": pieces}


def detokenize(body: Any, engine: LLMEngine, options: Options) -> dict[str, Any]:
    request = parse(DetokenizeRequest, body, options.max_nesting)
    model_name(request, engine, options)
    size = max(engine.text.size, engine.model_config.get_vocab_size())
    for token in (min(request.tokens), max(request.tokens)) if request.tokens else ():
        if not 0 <= token < size:
            raise ApiError(f"tokens has {token}, and this model's are 0 to {size - 1}", "tokens")
    return {"prompt": engine.tokenizer.decode(request.tokens)}


def tokenizer_info(engine: LLMEngine) -> dict[str, Any]:
    hf = engine.tokenizer
    return {
        "tokenizer_class": type(hf).__name__,
        "name_or_path": engine.model_config.tokenizer,
        "vocab_size": engine.text.size,
        "model_max_length": engine.model_config.max_model_len,
        "chat_template": resolve_chat_template(hf, engine.chat.template),
    } | {f"{name}_token": getattr(hf, f"{name}_token") for name in ("bos", "eos", "pad", "unk")}
