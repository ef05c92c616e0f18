"""Structured output, offline. tests/server/test_faults.py takes it through a failover."""

import json
import multiprocessing
import re
import signal
from contextlib import suppress
from typing import Annotated

import jsonschema
import psutil
import pydantic
import pytest

from lockstep import LLM, SamplingParams
from lockstep.api.request.structured import grammar_of
from lockstep.cluster.grammar import Grammars, lark_from_gbnf
from lockstep.cluster.grammar.messages import Job, Result
from lockstep.cluster.grammar.processes import Helpers
from lockstep.scheduler.constraint import StructuredOutputsParams
from lockstep.scheduler.messages import Request, Sampling
from tests.api.test_schemas import Cat, Dog
from tests.bits import bits
from tests.models import EOS

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "marks": {"type": "array", "items": {"enum": [1, 2]}, "minItems": 9, "maxItems": 12},
    },
    "required": ["name", "marks"],
    "additionalProperties": False,
}
VALID = jsonschema.Draft202012Validator(SCHEMA).is_valid
KINDS = [
    ({"json": SCHEMA}, lambda text: VALID(json.loads(text))),
    (
        {"json": json.dumps(SCHEMA), "disable_any_whitespace": True},
        lambda text: VALID(json.loads(text)) and '","marks":[' in text,
    ),
    ({"regex": r"(ab/[0-9]你){12}"}, re.compile(r"(ab/[0-9]你){12}").fullmatch),
    ({"choice": ['say "a"', "a\\b\n", "🙂"]}, {'say "a"', "a\\b\n", "🙂"}.__contains__),
    ({"grammar": 'start: "(" start ")" | "x"'}, re.compile(r"\(*x\)*").fullmatch),
    ({"grammar": 'root ::= word "!"\nword ::= [a-c]{3}'}, re.compile("[a-c]{3}!").fullmatch),
]


def answer(llm, wanted, prompt="go", **fields):
    params = SamplingParams(structured_outputs=wanted, **{"seed": 1, "max_tokens": 400} | fields)
    return llm.generate(prompt, params, use_tqdm=False)[0]


@pytest.mark.parametrize(("wanted", "fits"), KINDS)
def test_every_sample_fits(llm, wanted, fits):
    outputs = answer(llm, wanted, n=6).outputs
    assert [output.finish_reason for output in outputs] == ["stop"] * 6
    assert all(fits(output.text) for output in outputs)


def test_a_real_tokenizer_and_model_fill_a_schema(smol):
    schema = {"properties": {"city": {"type": "string"}}, "required": ["city"], "type": "object"}
    params = SamplingParams(
        structured_outputs={"json": schema | {"additionalProperties": False}}, temperature=0
    )
    question = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    [result] = smol.chat(question, params, use_tqdm=False)
    assert json.loads(result.outputs[0].text) == {"city": "Paris"}


def test_batching_preemption_and_drafts_change_no_bit(tiny, llm):
    each = [
        SamplingParams(structured_outputs=wanted, seed=seed, max_tokens=120, logprobs=1)
        for seed, wanted in enumerate([None, *(wanted for wanted, _ in KINDS)] * 2)
    ]
    options = {"device": "cpu", "cpus_per_rank": 1}
    with LLM(tiny, speculative_config={"num_speculative_tokens": 0}, **options) as plain:
        alone = [bits(*plain.generate("go", params, use_tqdm=False)) for params in each]
    with LLM(tiny, kv_cache_memory_bytes=64 << 10, max_num_batched_tokens=24, **options) as tight:
        assert list(map(bits, tight.generate(["go"] * len(each), each, use_tqdm=False))) == alone
        assert tight.llm_engine.status().preemptions > 0

    llm.llm_engine.add_request("drafted", "go", each[3])
    steps = []
    while llm.llm_engine.has_unfinished_requests():
        steps += llm.llm_engine.step()
    assert bits(steps[-1]) == alone[3]
    assert len(steps) < len(steps[-1].outputs[0].token_ids)


def masks_after(grammars, grammar, output, drafts=()):
    sampling = Sampling(seed=0, max_tokens=999, vocabulary=261, grammar=grammar)
    grammars.add(Request(0, [1], sampling, output=output))
    while not (started := grammars.before_step()):
        grammars.after_step([], idle=True)
    [(_, constraint)] = started
    while len(masks := constraint.masks(drafts)) <= len(drafts):
        grammars.before_step()
    grammars.drop(0)
    return masks


def test_a_grammar_taken_over_at_any_token_gives_the_same_masks(llm):
    grammars = Grammars(llm.llm_engine.preparer.grammars.lexicon, 4)
    grammar = grammar_of(StructuredOutputsParams(json=SCHEMA))
    tokens = answer(llm, {"json": SCHEMA}).outputs[0].token_ids[:-1]
    masks = masks_after(grammars, grammar, [], tokens)
    assert [masks_after(grammars, grammar, tokens[:n])[0] for n in range(len(masks))] == masks
    assert len(masks) == len(tokens) + 1


def chain(links):
    references = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(links)}
    return {"$defs": references | {f"d{links}": {}}, "$ref": "#/$defs/d0"}


SLOW_GBNF = "root ::= r0\n" + "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(9000))


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        ({"json": "{"}, "Expecting"),
        ({"json": "[]"}, "must be an object"),
        ({"json": {"type": "whole number"}}, "whole number"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"enum": ["a" * 300_000]}}, "the limit is 262144"),
        ({"json": chain(6000)}, "chained too deeply"),  # This overflows llguidance's stack.
        ({"regex": "(?<=a)b"}, "invalid regex"),
        ({"regex": "[a"}, "unclosed character class"),
        ({"regex": "xxxxxxxx" + "a?" * 60000 + "b"}, "max_grammar_work"),
        ({"grammar": 'start: A\nA: "xxxxxxxx"' + ' "a"?' * 40000}, "max_grammar_work"),
        ({"json": {"type": "string", "pattern": "^xxxxxxxx" + "a?" * 60000}}, "max_grammar_work"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": 'start: "a"\n:'}, "expecting rule"),
        ({"grammar": SLOW_GBNF + 'r9000 ::= "a"'}, "chained 9002 deep"),
    ],
)
def test_a_bad_or_huge_grammar_fails_only_its_own_request(llm, wanted, words):
    good = SamplingParams(structured_outputs={"regex": "[a-z]{9}"}, seed=1)
    each = [good, SamplingParams(structured_outputs=wanted), good]
    first, bad, last = llm.generate(["go"] * 3, each, use_tqdm=False)
    assert words in bad.error
    assert bits(first) == bits(last)


def test_a_grammar_that_forces_a_billion_bytes_is_followed_a_token_at_a_time(llm):
    result = answer(llm, {"regex": "[xy]((a{1000}){1000}){1000}"}, max_tokens=9)
    assert result.outputs[0].text[1:] == "a" * 8


def test_helpers_that_are_killed_mid_answer_are_replaced_and_change_no_bit(llm):
    engine, fields = llm.llm_engine, {"seed": 1, "max_tokens": 400, "stop": ","}
    engine.add_request("x", "go", SamplingParams(structured_outputs={"json": SCHEMA}, **fields))
    while not ((steps := engine.step()) and len(steps[-1].outputs[0].token_ids) > 5):
        pass
    killed = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "grammar.helper" in " ".join(child.cmdline()):
                child.kill()
                killed += 1
    assert killed
    while engine.has_unfinished_requests():
        steps += engine.step()
    assert bits(steps[-1]) == bits(answer(llm, {"json": SCHEMA}, **fields))
    assert answer(llm, {"regex": "after"}).outputs[0].text == "after"


def test_a_caller_may_ignore_its_childrens_ends():
    usual = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        helpers = Helpers(None)
        first, second = [helpers.start(Job("translate", 'root ::= "a"')) for _ in range(2)]
    finally:
        signal.signal(signal.SIGCHLD, usual)
    assert first.end() == -signal.SIGKILL
    assert '"a"' in second.ask(None, Result).text


def test_a_forked_caller_has_helpers_of_its_own():
    def translate():
        assert '"child"' in lark_from_gbnf('root ::= "child"')
        assert psutil.Process().children()

    lark_from_gbnf('root ::= "parent"')
    (child := multiprocessing.get_context("fork").Process(target=translate, daemon=True)).start()
    child.join()
    assert child.exitcode == 0


def test_a_one_of_that_may_overlap_is_warned_of(llm, caplog):
    def warnings(schema):
        caplog.clear()
        for _ in range(2):
            assert answer(llm, {"json": schema}, max_tokens=1).error is None
        return sum("oneOf" in message for message in caplog.messages)

    assert warnings({"oneOf": [{"type": "integer"}, {"type": "number"}]}) == 1
    assert warnings({"oneOf": [{"type": "integer"}, {"type": "string"}]}) == 0
    pets = pydantic.TypeAdapter(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")])
    assert warnings(pets.json_schema()) == 0


def test_a_lone_surrogate_is_refused_at_the_door():
    with pytest.raises(ValueError, match="lone surrogate"):
        SamplingParams(structured_outputs={"json": {"const": "\ud800"}})


def test_the_grammars_end_wins_over_min_tokens(llm):
    output = answer(llm, {"choice": ["yes", "no"]}, min_tokens=8).outputs[0]
    assert output.text in ("yes", "no") and output.finish_reason == "stop"
    eager = {"logit_bias": {EOS: 50}, "min_tokens": 3}
    assert answer(llm, {"regex": "a{1,5}"}, **eager).outputs[0].text == "aaa"


def test_a_stop_within_a_token_counts_only_where_the_grammar_is_complete(smol):
    def text(regex, stop):
        only = smol.llm_engine.text.encode(" there")
        fields = {"stop": stop, "allowed_token_ids": only, "max_tokens": 2}
        output = answer(smol, {"regex": regex}, **fields).outputs[0]
        return output.text, output.finish_reason

    assert text("[a-z ]+", "e") == (" th", "stop")
    assert text("[a-z ]{4,}", "e") == (" ther", "stop")
    assert text("( there)+", "e") == (" there there", "length")


def test_a_grammar_that_works_too_hard_fails_at_one_token_whatever_else_runs(tiny):
    costly = SamplingParams(
        structured_outputs={"regex": "[ab]*a[ab]{200}c"}, seed=1, max_tokens=900, min_tokens=900
    )
    costly.logit_bias = {69: -100}  # c
    others = [costly.clone() for _ in range(3)]
    for seed, params in enumerate(others, 2):
        params.seed = seed
    plain = SamplingParams(structured_outputs={"json": SCHEMA}, seed=1, max_tokens=400)
    with LLM(tiny, device="cpu", cpus_per_rank=1, max_grammar_work=1_000_000) as llm:
        [alone] = llm.generate("go", costly, use_tqdm=False)
        *_, among, bystander = llm.generate(["go"] * 5, [*others, costly, plain], use_tqdm=False)
    assert (alone.error_code, "max_grammar_work, 1000000" in alone.error) == ("grammar", True)
    assert len(alone.outputs[0].token_ids) > 9
    assert (among.outputs[0].token_ids, among.error) == (alone.outputs[0].token_ids, alone.error)
    assert VALID(json.loads(bystander.outputs[0].text))
