"""Turns a receipt into a request for one prefill, and judges the receipt by what that gives."""

import dataclasses

from msgspec.structs import replace

from lockstep.api.engine import LLMEngine
from lockstep.api.outputs import CompletionOutput, RequestOutput
from lockstep.api.reading import VERSION_1
from lockstep.api.reading.detokenizer import Detokenizer
from lockstep.api.receipts import Receipt, logprob_digest, logprob_marks, prompt_scores
from lockstep.api.request.inputs import CacheTooSmallError, Prepared
from lockstep.api.request.structured import LARGEST_GRAMMAR
from lockstep.api.text.tokenizer import Tokenizer
from lockstep.api.verify.verdict import Finding, first_difference
from lockstep.scheduler.sampling_params import RequestOutputKind, SamplingParams

_LARGEST_COMPILED_GRAMMAR = 8 * LARGEST_GRAMMAR  # It has been quoted on the way.


def _check_model(receipt: Receipt, engine: LLMEngine) -> None:
    theirs, ours = receipt.model, engine.identity
    # Arithmetic 1 hashes weights as they are stored, so their type is part of the digest.
    resaved = (
        ours.arithmetic == 1 and ours.weights != theirs.weights and ours.config == theirs.config
    )
    if resaved and theirs.weights in engine.model_config.digests_in_any_type(ours.weights):
        ours = replace(ours, weights=theirs.weights)
    differences = [
        f"{what} ({str(there)[:16]!r} there, {str(here)[:16]!r} here)"
        for what, there, here in (
            ("other weights", theirs.weights, ours.weights),
            ("another model config", theirs.config, ours.config),
            ("another device class", theirs.device_class, ours.device_class),
            ("a tokenizer of another size", theirs.vocabulary, engine.preparer.vocabulary),
        )
        if there != here
    ]
    other = theirs.config != ours.config and engine.model_config.other_quantizations()
    if other and theirs.config in other and len(differences) == 1:
        raise Finding("not_checkable", f"it was made with another {other[theirs.config]}")
    if differences:
        reason = f"it was made with {' and '.join(differences)}"
        if receipt.version == 1 and theirs.config != ours.config:
            reason += "; if hf_overrides or a tied lm_head are the cause, set load_as_v1"
        raise Finding("not_checkable", reason)
    if receipt.fingerprint != engine.fingerprint_with(ours.weights):
        raise Finding("wrong", "its fingerprint is not that of the model that it describes")
    length = len(receipt.prompt_token_ids) + max(len(receipt.token_ids), 1)
    if length > (longest := engine.model_config.max_model_len):
        raise Finding("not_checkable", f"it has {length} tokens, and max_model_len is {longest}")


def _params(receipt: Receipt) -> SamplingParams:
    """No room is asked for past the claim, so a small cache can check a short answer."""
    asked = receipt.sampling
    most = min(asked.max_tokens, max(len(receipt.token_ids), 1))
    return SamplingParams(
        seed=int(asked.seed),
        max_tokens=most,
        min_tokens=min(asked.min_tokens, most),
        temperature=asked.temperature,
        top_p=asked.top_p,
        top_k=asked.top_k,
        min_p=asked.min_p,
        repetition_penalty=asked.repetition_penalty,
        frequency_penalty=asked.frequency_penalty,
        presence_penalty=asked.presence_penalty,
        logit_bias={token: float(bias) for token, bias in asked.logit_bias},
        allowed_token_ids=asked.allowed_token_ids,
        stop=asked.stop,
        stop_token_ids=asked.stop_token_ids,
        ignore_eos=asked.ignore_eos,
        include_stop_str_in_output=asked.include_stop_str_in_output,
        skip_special_tokens=asked.skip_special_tokens,
        detokenize=asked.detokenize,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


def request_for(
    receipt: Receipt, engine: LLMEngine, logprobs: int | None, prompt_logprobs: int | None
) -> Prepared:
    """A receipt is anybody's text, so nothing in it reaches a rank unchecked."""
    _check_model(receipt, engine)
    # A token that is drawn is listed beside the alternatives.
    if (
        0
        <= (most := engine.model_config.max_logprobs)
        < max(logprobs or 0, prompt_logprobs or 0) - 1
    ):
        raise Finding("not_checkable", f"it lists more alternatives than max_logprobs, {most}")
    asked, width = receipt.sampling, engine.model_config.get_vocab_size()
    try:
        request = engine.prepare(receipt.prompt_token_ids, _params(receipt))
    except CacheTooSmallError as error:
        raise Finding("not_checkable", str(error)) from None
    except ValueError as error:
        raise Finding("wrong", f"no request can have its parameters: {error}") from None
    if any(token >= width for word in (asked.eos_token_ids, *asked.bad_words) for token in word):
        raise Finding("wrong", f"its parameters have a token id past this model's {width}")
    if asked.grammar:
        try:
            if len(asked.grammar) > _LARGEST_COMPILED_GRAMMAR:
                raise ValueError(f"it has more than {_LARGEST_COMPILED_GRAMMAR} characters")
            engine.preparer.grammars.check(asked.grammar)
        except ValueError as error:
            raise Finding("not_checkable", f"its grammar is not usable: {error!r:.300}") from None
    if receipt.scores_prompt is True:
        prompt_logprobs = prompt_logprobs or 0
    request.params.logprobs, request.params.prompt_logprobs = logprobs, prompt_logprobs
    sampling = replace(
        request.sampling,
        eos_token_ids=tuple(asked.eos_token_ids),
        bad_words=tuple(map(tuple, asked.bad_words)),
        grammar=asked.grammar or None,
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        logprobs_mode=asked.logprobs_mode,
    )
    reading = VERSION_1 if receipt.version == 1 else asked.reading
    # An id that does not exist is never drawn, so it is found wrong whatever stands in for it.
    claim = [token if token < width else 0 for token in receipt.token_ids] or [0]
    return dataclasses.replace(request, sampling=sampling, claim=claim, reading=reading)


def text_finding(
    claimed: str, true: str, request: Prepared, tokens: list[int], tokenizer: Tokenizer
) -> Finding:
    """Finds the token that writes the first character that differs."""
    at = first_difference(claimed, true) or 0
    detokenizer = Detokenizer(tokenizer, request.params, request.prompt, request.reading)
    written = position = 0
    for token in tokens:
        if (written := written + len(detokenizer.push(token, may_stop=False))) > at:
            break
        position += 1
    return Finding("wrong", f"its text leaves its tokens' text at character {at}", position)


def as_claimed(receipt: Receipt, result: RequestOutput) -> RequestOutput:
    """With the fingerprint that has been found to name this model, and no answer if it has none."""
    result = dataclasses.replace(result, fingerprint=receipt.fingerprint)
    if receipt.scores_prompt is True and not result.error:
        scores = prompt_scores(result.prompt_token_ids, result.prompt_logprobs or [])
        seed = result.outputs[0].seed
        result.outputs = [CompletionOutput(0, "", [], None, [], "length", None, seed, scores)]
    return result


def _judge_scores(receipt: Receipt, result: RequestOutput) -> None:
    scores = result.outputs[0].token_logprobs
    if result.error or receipt.token_ids or receipt.text or receipt.finish_reason != "length":
        raise Finding("wrong", result.error or "it only scores its prompt, and yet has an answer")
    if (at := first_difference(logprob_marks(scores), receipt.logprob_marks)) is not None:
        raise Finding("wrong", "the bits of its prompt's logprob are not the model's", at // 2 + 1)
    if receipt.logprob_digest != logprob_digest(int(receipt.sampling.seed), scores):
        raise Finding("wrong", "its digest is not that of its seed and the model's logprob bits")


def judge(receipt: Receipt, request: Prepared, result: RequestOutput, tokenizer: Tokenizer) -> None:
    """Raises a `Finding` for the first thing that is not as the receipt has it."""
    if result.error and result.error_code == "crashed_ranks":
        raise Finding("not_checkable", result.error)
    if receipt.scores_prompt is True:
        _judge_scores(receipt, result)
        return
    [drawn], claimed = result.outputs, receipt.token_ids
    parted = first_difference(claimed, drawn.token_ids)
    shared = len(claimed) if parted is None else parted

    marks = logprob_marks(drawn.token_logprobs[:shared])
    if (at := first_difference(marks, receipt.logprob_marks[: 2 * shared])) is not None:
        raise Finding("wrong", "the bits of its logprob are not the model's", at // 2)
    if shared < min(len(claimed), len(drawn.token_ids)):
        reason = f"it has token {claimed[shared]} where the sampler draws {drawn.token_ids[shared]}"
        raise Finding("wrong", reason, shared)
    if shared < len(claimed):
        reason = result.error or f"it goes on after the answer's end ({drawn.finish_reason})"
        raise Finding("wrong", reason, shared)
    whole = drawn.finish_reason == "stop" or len(claimed) == receipt.sampling.max_tokens
    if parted is not None or not whole:
        raise Finding("wrong", "it ends here, and the answer goes on", shared)
    if receipt.finish_reason != drawn.finish_reason:
        reason = f"its finish_reason is {receipt.finish_reason}, and not {drawn.finish_reason}"
        raise Finding("wrong", reason, shared - 1)
    digest = logprob_digest(int(receipt.sampling.seed), drawn.token_logprobs)
    if (receipt.logprob_digest, receipt.logprob_marks) != (digest, marks):
        raise Finding("wrong", "its digest is not that of its seed and the model's logprob bits")
    if receipt.text != drawn.text:
        raise text_finding(receipt.text, drawn.text, request, claimed, tokenizer)
