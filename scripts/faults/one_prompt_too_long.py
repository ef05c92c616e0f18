"""A batch in which one prompt is longer than the context."""

from lockstep import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
prompts = ["The capital of France is", "word " * 9000, "One, two, three,"]
params = SamplingParams(temperature=0, max_tokens=32)
first, long, last = llm.generate(prompts, params)
assert "9001" in str(long.error) and "8192" in str(long.error)
assert not llm.llm_engine.has_unfinished_requests()
again = llm.generate(prompts[::2], params, on_error="raise")
assert [first.outputs, last.outputs] == [result.outputs for result in again]
print(f"the others were answered in order, and the long one got: {long.error}")
