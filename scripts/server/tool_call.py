"""A tool call and its follow-up through the `openai` client, whole and streamed."""

from typing import Any

from launch import arguments, serving
from openai import OpenAI

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city", "parameters": CITY}
QUESTION = {"role": "user", "content": "What is the weather in Oslo and in Lima?"}


def ask(client: OpenAI, messages: list[Any], choice: str) -> Any:
    request: dict[str, Any] = {"model": "m", "messages": messages, "tool_choice": choice}
    request |= {"tools": [{"type": "function", "function": WEATHER}]}
    request |= {"temperature": 0, "seed": 1, "max_tokens": 100}
    whole = client.chat.completions.create(**request).choices[0]
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0]

    def said(answer: Any) -> tuple[str, str, list[tuple[str, str, str]]]:
        calls = answer.message.tool_calls or ()
        written = [(call.id, call.function.name, call.function.arguments) for call in calls]
        return answer.finish_reason, answer.message.content or "", written

    print(f"{choice}: {said(whole)}")
    assert said(streamed) == said(whole), said(streamed)
    return whole.message


def main() -> None:
    parser = arguments(__doc__)
    parser.set_defaults(model="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tool-call-parser", default="granite")
    args = parser.parse_args()
    flags = ["--enable-auto-tool-choice", f"--tool-call-parser={args.tool_call_parser}"]
    flags += ["--served-model-name=m", "--max-model-len=4096", "--chat-template-date=2026-01-31"]
    with serving(args.model, *flags) as (url, _):
        client = OpenAI(base_url=f"{url}/v1", api_key="none")
        for choice in ("auto", "required"):
            message = ask(client, [QUESTION], choice)
            assert message.tool_calls, "the model called no tool"
            messages = [QUESTION, message]
            for call in message.tool_calls:
                weather = "7 C, rain" if "Oslo" in call.function.arguments else "24 C, sun"
                messages.append({"role": "tool", "tool_call_id": call.id, "content": weather})
            answer = ask(client, messages, "auto").content or ""
            assert "7" in answer and "24" in answer, "the answer does not use the tools' results"


if __name__ == "__main__":
    main()
