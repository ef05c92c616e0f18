"""Prints the tables of KL divergences in docs/arithmetic.md."""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests import accuracy

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
PASSAGES = 12
CASES = {
    "as published": (accuracy.SCORED, None),
    "at 4,096 tokens of context": (4096, None),
    "one pair's keys times 64, queries over 64": (accuracy.SCORED, accuracy.with_unequal_pair),
    "100 added to two key channels": (accuracy.SCORED, accuracy.with_biased_keys),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="*", default=MODELS, help="Of the Llama family.")
parser.add_argument("--experts", metavar="MODEL", help="Instead, this mixture's median and mean.")
args = parser.parse_args()
if args.experts:
    # One flipped choice reaches every later position, so a single passage says little.
    text, size = accuracy.prompt_of(args.experts, PASSAGES * accuracy.SCORED), accuracy.SCORED
    ours, theirs = accuracy.kls(
        args.experts, [text[at : at + size] for at in range(0, len(text), size)], [2]
    )
    print("by passage:", *(f"{r:.2f}" for r in ours.median(1).values / theirs.median(1).values))
    for name in ("median", "mean"):
        a, b = (getattr(each, name)().item() for each in (ours, theirs))
        print(f"| {name} | {a:.1e} | {b:.1e} | {a / b:.2f} |")
for model in [] if args.experts else args.models:
    for case, (length, change) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            changed = change(model, folder) if change else model
            kls = accuracy.mean_kls(changed, accuracy.prompt_of(model, length))
        cells = [Path(model).name, case, *(f"{kl:.1e}" for kl in kls), f"{kls[1] / kls[2]:.2f}"]
        print("|", " | ".join(cells), "|", flush=True)
