"""A Chinese chat with Qwen 2.5's sampling defaults, on the CPU. Give it a model's folder."""

import sys

from lockstep import LLM, SamplingParams

llm = LLM(sys.argv[1] if len(sys.argv) > 1 else "Qwen/Qwen2.5-0.5B-Instruct", device="cpu")
messages = [{"role": "user", "content": "给我介绍一下大型语言模型。"}]
text = llm.get_tokenizer().apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
params = SamplingParams(temperature=0.7, top_p=0.8, repetition_penalty=1.05, max_tokens=512)
[output] = llm.generate([text], params, on_error="raise")[0].outputs
print(f"{len(output.token_ids)} tokens, then {output.finish_reason}: {output.text!r}")
