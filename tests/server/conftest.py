import warnings

import pytest

from tests import models
from tests.server.running import serve

TEMPLATE = (
    "{{ bos_token }}{% for t in tools or [] %}TOOL {{ t.function.name }};{% endfor %}"
    "{% if dated %}{{ strftime_now('%d %b %Y') }}{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% if 'tool_calls' in m %}{% for c in m.tool_calls %}"
    "CALL {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}{% endif %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>"
    "{% if not enable_thinking %}<think></think>{% elif opened %}<think>{% endif %}{% endif %}"
)


@pytest.fixture(autouse=True)
def _completions_are_not_deprecated_here():
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning, "tests.server")


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A small model with a long context, and the tokens and template for reasoning and tools."""
    from transformers import AutoTokenizer

    folder = models.write_model(tmp_path_factory.mktemp("agent"), max_position_embeddings=32768)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_tokens(["[TOOL_CALLS]", "<|tool_call|>", "<arg_key>"], special_tokens=True)
    tokenizer.add_tokens(
        ["</arg_value>"]
    )  # So GLM has a special tag, an added one, and plain text.
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def reference(agent):
    from lockstep import LLM

    with LLM(agent, device="cpu", cpus_per_rank=1, kv_cache_memory_bytes=32 << 20) as llm:
        yield llm


@pytest.fixture(scope="session")
def server(agent, tmp_path_factory):
    flags = (
        "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 "
        "--chat-template-date 2031-02-03 --max-queue-length 300 --max-body-bytes 1M "
        '--max-prompts 8 --kv-cache-memory-bytes 32M --allowed-origins ["http://localhost:3000"]'
    )
    with serve(tmp_path_factory.mktemp("server"), agent, *flags.split()) as running:
        yield running
    assert running.process.returncode == 0
    assert "Traceback" not in running.log
