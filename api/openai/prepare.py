"""Turns a request's body into requests that the engine can take."""

import copy
import hashlib
import secrets
from collections import Counter
from functools import partial
from typing import Any

from msgspec.structs import replace

from lockstep.api.engine import LLMEngine
from lockstep.api.identity import on_one_day
from lockstep.api.openai import constraints, harmony
from lockstep.api.openai.blame import blaming
from lockstep.api.openai.call import Call, Kind, Options
from lockstep.api.openai.errors import ApiError
from lockstep.api.openai.requests import (
    Body,
    ChatRequest,
    CompletionRequest,
    Conversation,
    GenerationRequest,
    SamplingFields,
    parse,
)
from lockstep.api.reading.tags import FORMATS, tags_of
from lockstep.api.request.inputs import Prepared
from lockstep.scheduler.sampling_params import RequestOutputKind, SamplingParams
from lockstep.scheduler.seeds import SEED_LIMIT, token_bytes

_SEED_ROOM = 1 << 32  # for the seeds that follow a drawn one


def model_name(request: Body, engine: LLMEngine, options: Options) -> str:
    names = options.model_names
    if request.model and names and request.model not in names:
        message = f"there is no model {request.model!r:.100} here, only {', '.join(names)}"
        raise ApiError(message, "model", 404, "model_not_found")
    return request.model or (names[0] if names else engine.model_config.model)


def _short_ids(options: Options) -> bool:
    return bool(options.call_format and FORMATS[options.call_format].short_ids)


def render(request: Conversation, body: Any, engine: LLMEngine, options: Options) -> str:
    """The template gets the body's own messages and tools, with keys in the client's order."""
    variables = dict(options.default_chat_template_kwargs or {})
    if request.documents:
        variables["documents"] = request.documents
    if effort := request.reasoning_effort:
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    hidden = options.exclude_tools_when_tool_choice_none and body.get("tool_choice") == "none"
    continuing, starting = bool(request.continue_final_message), request.add_generation_prompt
    messages, tools = body["messages"], body["tools"] if request.tools and not hidden else None
    with blaming("messages"):
        if options.harmony:
            messages, tools = harmony.fitted(messages, tools)
        return engine.chat.render(
            messages,
            add_generation_prompt=not continuing if starting is None else starting,
            continue_final_message=continuing,
            tools=tools,
            variables=variables | (request.chat_template_kwargs or {}),
            date=options.date,
            short_ids=_short_ids(options),
        )


def _at_most(field: str, count: int, what: str, limit: str, options: Options) -> None:
    if count > (most := getattr(options, limit)):
        raise ApiError(f"{field} has {count} {what}, and {limit} is {most}", field)


def _sampling_fields(
    request: GenerationRequest, engine: LLMEngine, options: Options
) -> dict[str, Any]:
    given = {k: v for k in SamplingFields.model_fields if (v := getattr(request, k)) is not None}
    if given.get("stop") == "":
        given["stop"] = []
    stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
    _at_most("n", request.n or 1, "samples", "max_n", options)
    _at_most("stop", len(stops), "strings", "max_stop_strings", options)
    _at_most("bad_words", len(request.bad_words or ()), "words", "max_bad_words", options)
    for field, strings in (("stop", stops), ("bad_words", request.bad_words or [])):
        longest = max(map(len, strings), default=0)
        _at_most(field, longest, "characters in one string", "max_stop_length", options)
    if given.get("seed", -1) == -1:
        drawn = options.seed is None
        given["seed"] = secrets.randbelow(SEED_LIMIT - _SEED_ROOM) if drawn else options.seed
    if request.stream and not options.streaming:
        raise ApiError("stream must be false here", "stream")
    kind = RequestOutputKind.DELTA if request.stream else RequestOutputKind.FINAL_ONLY
    defaults = engine.model_config.get_diff_sampling_param() | dict(options.defaults)
    return defaults | given | {"output_kind": kind}


def _prepare_all(
    prompts: list[Any], params: SamplingParams, tokenization: dict[str, bool], engine: LLMEngine
) -> list[Prepared]:
    """Long lists and grammars are worked through once, and not for every prompt."""
    requests = [first := engine.prepare(prompts[0], params, tokenization)]
    lengths = SamplingParams(
        max_tokens=params.max_tokens,
        min_tokens=params.min_tokens,
        truncate_prompt_tokens=params.truncate_prompt_tokens,
    )
    for prompt in prompts[1:]:
        requests.append(own := engine.prepare(prompt, lengths, tokenization))
        own.params = copy.copy(first.params)
        own.sampling = replace(
            first.sampling, max_tokens=own.sampling.max_tokens, min_tokens=own.sampling.min_tokens
        )
    return requests


def _prepare_completion(
    call: Call,
    request: CompletionRequest,
    fields: dict[str, Any],
    engine: LLMEngine,
    options: Options,
) -> None:
    prompt = request.prompt
    one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    prompts: list[Any] = [prompt] if one else list(prompt)
    _at_most("prompt", len(prompts), "prompts", "max_prompts", options)
    if request.max_tokens is None and "max_tokens" in request.model_fields_set:
        fields.setdefault("max_tokens", None)  # As in vLLM, null is the rest of the context.
    if request.logprobs is not None:
        fields["logprobs"] = request.logprobs
    if request.echo and fields.get("logprobs") is not None:
        fields.setdefault("prompt_logprobs", fields["logprobs"])
    if request.echo and request.max_tokens == 0:
        fields["max_tokens"] = 1
        if call.receipts:  # It covers the prompt's logprobs.
            fields.setdefault("prompt_logprobs", 0)
    wanted, field, _ = constraints.asked_format(request, engine)
    tokenization = {"add_special_tokens": request.add_special_tokens is not False}
    salted: list[Any] = [
        {
            "prompt" if isinstance(p, str) else "prompt_token_ids": p,
            "cache_salt": request.cache_salt,
        }
        for p in prompts
    ]
    with blaming("prompt", structured_outputs=field):
        params = SamplingParams(**fields, structured_outputs=wanted)
        call.requests = _prepare_all(salted, params, tokenization, engine)
    if request.seed in (None, -1):  # Equal prompts with no seed ask for different samples.
        repeats: Counter[tuple[int, ...]] = Counter()
        for prepared in call.requests:
            prepared.params.seed = call.seed + params.n * repeats[key := tuple(prepared.prompt)]
            repeats[key] += 1
    if request.echo:
        call.echoes = [_echo(prepared, engine) for prepared in call.requests]


def _echo(request: Prepared, engine: LLMEngine) -> str:
    if request.text is not None and request.params.truncate_prompt_tokens is None:
        return request.text
    return str(engine.tokenizer.decode(request.prompt))


def _prepare_chat(
    call: Call,
    request: ChatRequest,
    text: str,
    fields: dict[str, Any],
    engine: LLMEngine,
    options: Options,
) -> None:
    if request.echo:
        raise ApiError("Lockstep does not support echo in a chat", "echo")
    if request.top_logprobs and not request.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
    if request.logprobs:
        fields["logprobs"] = request.top_logprobs or 0
    renamed = {"logprobs": "top_logprobs"}
    fields.setdefault("max_tokens", None)
    if request.max_completion_tokens is not None:
        fields["max_tokens"] = request.max_completion_tokens
        renamed["max_tokens"] = "max_completion_tokens"

    wanted, field, reading = constraints.chat_constraints(request, text, engine, options)
    if any(engine.text.special_ids.intersection(engine.text.encode(t)) for t in tags_of(reading)):
        reading = replace(reading, only_markers=fields.get("skip_special_tokens") is not False)
        fields["skip_special_tokens"] = False  # The parsers must see their tags.

    with blaming("messages", structured_outputs=field, **renamed):
        params = SamplingParams(**fields, structured_outputs=wanted)
        tokenization = {"add_special_tokens": bool(request.add_special_tokens)}
        prompt: Any = {"prompt": text, "cache_salt": request.cache_salt}
        call.requests = [engine.prepare(prompt, params, tokenization)]
    call.requests[0].reading, call.short_ids = reading, _short_ids(options)


def seed_from(digest: str) -> int:
    """For a request that has none, from a hash in hexadecimal."""
    return int(digest[:16], 16) % (SEED_LIMIT - _SEED_ROOM)


def _derive_seed(call: Call, engine: LLMEngine) -> None:
    """From the prompts' tokens alone, so that it is the same in every protocol."""
    running = hashlib.sha256(b"%d" % engine.args.seed)
    for request in call.requests:
        running.update(b" %d " % len(request.prompt) + token_bytes(request.prompt))
    old, call.seed = call.seed, seed_from(running.hexdigest())
    for request in call.requests:
        request.params.seed = (request.params.seed or 0) - old + call.seed


def prepare_call(
    kind: Kind, body: Any, engine: LLMEngine, options: Options, shown: Any = None
) -> Call:
    """Raises an `ApiError` that names the field at fault. Any thread may call it.

    If `shown` is given, the chat template gets its messages and tools, and not the body's.
    """
    request: ChatRequest | CompletionRequest
    if kind == "chat":
        request = parse(ChatRequest, body, options.max_nesting)
    else:
        request = parse(CompletionRequest, body, options.max_nesting)
    fields = _sampling_fields(request, engine, options)
    as_ids = request.return_tokens_as_token_ids
    call = Call(
        request=request,
        requests=[],
        model=model_name(request, engine, options),
        seed=fields["seed"],
        tokenizer=engine.text,
        receipts=options.receipts or bool(request.receipt),
        tokens_as_ids=options.return_tokens_as_token_ids if as_ids is None else as_ids,
    )
    identify = partial(engine.identities.served, options)
    if isinstance(request, ChatRequest):
        text, identity = on_one_day(
            partial(render, request, shown or body, engine, options), identify
        )
        _prepare_chat(call, request, text, fields, engine, options)
    else:
        _prepare_completion(call, request, fields, engine, options)
        identity = identify()
    if options.derive_seed and request.seed in (None, -1):
        _derive_seed(call, engine)
    with blaming("priority"):
        ranked = engine.args.scheduling_policy == "priority"
        priority = engine.checked_priority(request.priority) if ranked else 0
    for prepared in call.requests:
        prepared.identity, prepared.priority = identity, priority
    return call
