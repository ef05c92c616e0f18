"""Prints the KL divergence from float32 transformers of each `quantization`, and of llama.cpp's.

All are scored as llama-perplexity scores: on the second half of each of a text's chunks.
"""

import argparse
import inspect
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).parents[1]))

from lockstep.kernels.quantise import FORMATS
from lockstep.scheduler.messages import Sampling
from tests.threaded import ThreadedRanks

CHUNK, CHUNKS = 256, 9
SCORED = slice(CHUNK // 2, CHUNK - 1)
RANGE = 16  # llama-perplexity saves a logit that is further below the largest as if it were not.


def text_for(model: str) -> str:
    """A third each of legal prose, Python's manual and Python source."""
    licence = (Path(__file__).parents[1] / "LICENSE").read_text().split()[500:]
    manual = topics["specialnames"].split()[:2000]
    parts = " ".join(licence), " ".join(manual), inspect.getsource(argparse)[:10_000]
    tokenizer = AutoTokenizer.from_pretrained(model)
    share = CHUNK * CHUNKS // len(parts) + 8
    return "\n".join(str(tokenizer.decode(tokenizer.encode(part)[:share])) for part in parts)


def of_llama(programs: Path, gguf: Path, kind: str, text: str, threads: int) -> tuple[Any, Any]:
    """The chunks' token ids, and the logits."""

    def run(program: str, *arguments: object) -> None:
        command = [programs / program, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            sys.exit(f"{program} failed:\n{done.stderr[-2000:]}")

    with tempfile.TemporaryDirectory() as folder:
        model, words, saved = (Path(folder, name) for name in ("model.gguf", "text", "logits"))
        words.write_text(text)
        run("llama-quantize", gguf, model, kind, threads)
        sizes = "-c", CHUNK, "-b", CHUNK, "--chunks", CHUNKS, "-t", threads
        run("llama-perplexity", "-m", model, "-f", words, "--kl-divergence-base", saved, *sizes)
        chunk, vocabulary, chunks = map(int, np.fromfile(saved, np.int32, 3, offset=8))
        tokens = np.fromfile(saved, np.int32, chunks * chunk, offset=20).reshape(chunks, chunk)
        row = [("step", "f4"), ("least", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)]
        rows = np.fromfile(saved, row, offset=20 + tokens.nbytes)
    return tokens.tolist(), rows["steps"][:, :vocabulary] * rows["step"][:, None]


def of_transformers(model: str, chunks: list[list[int]]) -> Any:
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    kept = torch.arange(CHUNK)[SCORED]
    with torch.no_grad():
        return np.vstack([loaded(torch.tensor([c]), logits_to_keep=kept).logits[0] for c in chunks])


def of_lockstep(model: str, name: str, chunks: list[list[int]], threads: int) -> Any:
    group = ThreadedRanks(model, threads=threads, arithmetic=2, quantization=name)
    decoder, pieces, scored = group.workers[0].decoder, [], []
    logits = decoder.logits

    def noted(hidden: Any) -> Any:
        pieces.append(logits(hidden).copy())
        return pieces[-1]

    decoder.logits = noted
    for chunk in chunks:
        group.updates([(chunk, Sampling(0, 1, group.spec.vocab_size, prompt_logprobs=0))])
        scored.append(np.vstack(pieces)[SCORED])
        pieces.clear()
    return np.vstack(scored)


def divergences(exact: Any, other: Any) -> Any:
    """At each position. Both sides' logits are cut to the range that llama.cpp's are."""

    def logprobs(logits: Any) -> Iterator[torch.Tensor]:
        for rows in torch.from_numpy(logits).split(32):
            yield (rows - rows.amax(-1, keepdim=True)).clamp(min=-RANGE).double().log_softmax(-1)

    pairs = zip(logprobs(exact), logprobs(other), strict=True)
    return torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in pairs]).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="Such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    parser.add_argument("gguf", type=Path, help="The same in bf16, from convert_hf_to_gguf.py.")
    parser.add_argument("programs", type=Path, help="Has llama-quantize and llama-perplexity.")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    text = text_for(args.model)
    chunks, q8 = of_llama(args.programs, args.gguf, "Q8_0", text, args.threads)
    exact = of_transformers(args.model, chunks)

    def report(label: str, logits: Any) -> None:
        kls = divergences(exact, logits)
        print(f"| {label} | {kls.mean():.2e} | {np.median(kls):.2e} |", flush=True)

    print(f"| {len(exact):,} positions | mean KL | median |\n|---|---|---|")
    report("llama.cpp Q8_0", q8)
    report("llama.cpp Q4_0", of_llama(args.programs, args.gguf, "Q4_0", text, args.threads)[1])
    for name in FORMATS:
        report(name, of_lockstep(args.model, name, chunks, args.threads))


if __name__ == "__main__":
    main()
