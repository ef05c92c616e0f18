"""Writes a model of Qwen3.5-0.8B's shape with random weights, and SmolLM2's tokenizer.

Usage: python scripts/benchmark/random_qwen.py FOLDER
"""

import sys
from typing import Any

import torch
import transformers

TEXT = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}


def main(folder: str) -> None:
    library: Any = transformers
    torch.manual_seed(0)
    config = library.AutoConfig.for_model("qwen3_5_text", **TEXT)
    model = library.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer = library.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main(sys.argv[1])
