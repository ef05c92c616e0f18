"""Chats in this process with a model that says what it is told, as far as a grammar lets it."""

import dataclasses
import json
from unittest import mock

import numpy as np

from lockstep.api.openai import Chunker, Options, prepare_call, response_body
from lockstep.workers.step.sequence import Sequence
from tests.models import EOS

GO = [{"role": "user", "content": "go"}]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
OPENED = {"chat_template_kwargs": {"enable_thinking": True, "opened": True}}


def run(engine, call, script):
    """Where the script is ruled out, or has ended, the random model speaks."""
    tokens, mask_for = [*engine.text.encode(script or ""), EOS], Sequence.mask_for

    def steered(self, chunk, nth_draw):
        mask, at = mask_for(self, chunk, nth_draw), len(self.tokens) - self.prompt_length
        token = tokens[min(at, len(tokens) - 1)]
        if script is None or (mask is not None and not mask[token // 32] >> token % 32 & 1):
            return mask
        only = np.zeros(-(-engine.model_config.get_vocab_size() // 32), np.uint32)
        only[token // 32] = 1 << token % 32
        return only

    never_plain = mock.PropertyMock(return_value=False)  # Or nothing would ask for its mask.
    with mock.patch.multiple(Sequence, create=True, mask_for=steered, plain=never_plain):
        engine.add_prepared("scripted", call.requests[0])
        results = []
        while engine.has_unfinished_requests():
            results += engine.step()
    return results


def _joined(results):
    outputs = [result.outputs[0] for result in results]
    text, tokens = "".join(o.text for o in outputs), [t for o in outputs for t in o.token_ids]
    output = dataclasses.replace(outputs[-1], text=text, token_ids=tokens)
    return dataclasses.replace(results[-1], outputs=[output])


def _added_up(chunks):
    answer = {"reasoning": "", "content": "", "calls": [], "finish_reason": None}
    for choice in (chunk["choices"][0] for chunk in chunks):
        assert answer["finish_reason"] is None
        message = choice.get("delta") or choice.get("message") or {}
        answer["reasoning"] += message.get("reasoning") or ""
        answer["content"] += message.get("content") or ""
        for call in message.get("tool_calls", ()):
            if "id" in call:
                assert call.get("index", len(answer["calls"])) == len(answer["calls"])
                answer["calls"].append([call["function"]["name"], ""])
            answer["calls"][call.get("index", -1)][1] += call["function"]["arguments"]
        answer["finish_reason"] = choice["finish_reason"]
    return answer


@dataclasses.dataclass
class Said:
    reasoning: str = ""
    content: str = ""
    calls: list = dataclasses.field(default_factory=list)  # [name, arguments] for each
    finish_reason: str = "stop"


def prepare(llm, body, tools="hermes", reasoning="qwen3"):
    options = Options(
        enable_auto_tool_choice=bool(tools), tool_call_parser=tools, reasoning_parser=reasoning
    )
    body = json.loads(json.dumps({"messages": GO, "seed": 1, "max_tokens": 300} | body))
    return prepare_call("chat", body, llm.llm_engine, options)


def respond(llm, script, body, **parsers):
    call = prepare(llm, body, **parsers)
    return response_body(call, run(llm.llm_engine, call, script), "id", 0)


def say(llm, script, body, joins=lambda: 1, **parsers):
    """The whole answer, once a stream has added up to it. A chunk has `joins()` deltas."""
    whole = _added_up([respond(llm, script, body, **parsers)])
    call = prepare(llm, body | {"stream": True}, **parsers)
    deltas, chunker, chunks = run(llm.llm_engine, call, script), Chunker(call, "id", 0), []
    while deltas:
        count = joins()
        chunks += chunker.chunks(0, _joined(deltas[:count]))
        del deltas[:count]
    assert _added_up(chunks) == whole
    return Said(**whole)


def prefilled(text):
    return {
        "messages": [*GO, {"role": "assistant", "content": text}],
        "continue_final_message": True,
    }


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def json_format(schema, **fields):
    format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, **fields}}
    return {"response_format": format}


def closed(**properties):
    fields = {"properties": properties, "required": [*properties], "additionalProperties": False}
    return {"type": "object"} | fields


CITY = closed(city={"$ref": "#/$defs/city"}) | {"$defs": {"city": {"enum": ["Oslo", "北 京"]}}}
TOOLS = {"tools": [tool("weather", CITY), tool("time")]}
OSLO = '{"city": "Oslo"}'
PARSERS = ["hermes", "llama3_json", "mistral", "granite", "glm45", "qwen3_coder", "gemma4"]


def _tagged(name, arguments):
    text = f"<tool_call>{name}\n"
    for key, value in arguments.items():
        value = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        text += f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"
    return text + "</tool_call>"


def _xml(name, arguments):
    text = f"<tool_call>\n<function={name}>\n"
    for key, value in arguments.items():
        value = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        text += f"<parameter={key}>\n{value}\n</parameter>\n"
    return text + "</function>\n</tool_call>"


def written(parser, *calls):
    """Calls, each a name and its arguments, as that parser's models write them."""
    key = "parameters" if parser == "llama3_json" else "arguments"
    each = [f'{{"name": "{name}", "{key}": {arguments}}}' for name, arguments in calls]
    if parser == "hermes":
        return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in each)
    if parser == "granite":
        return f"<|tool_call|>[{', '.join(each)}]"
    if parser == "glm45":
        return "\n".join(_tagged(name, json.loads(arguments)) for name, arguments in calls)
    if parser == "qwen3_coder":
        return "\n".join(_xml(name, json.loads(arguments)) for name, arguments in calls)
    if parser == "gemma4":  # As under a grammar. Its own notation has tests of its own.
        return "".join(f"<|tool_call>call:{name}{own}<tool_call|>" for name, own in calls)
    if parser == "mistral":
        return f"[TOOL_CALLS][{', '.join(each)}]"
    return ("\n" if parser == "forced" else "; ").join(each)
