"""The CPU's sampler, bit for bit, in four launches.

In the first three, a program takes one piece of a row. They edit the logits, weigh them by their
depth below the best, and list the few tokens that `top_k` or `top_p` can keep. In the last, a
program takes a row, and cuts and draws from that list. Weights are integers, so their sums have no
order.
"""

import torch

from lockstep.kernels.gpu.functions import ceil_div, launch, power_of_two
from lockstep.kernels.gpu.sampler import draw, pieces


def sample(logits: torch.Tensor, arguments: list[torch.Tensor], most: int) -> torch.Tensor:
    """`arguments` are a `SampleBatch`'s arrays, as words. A row of the result is the words of the
    token, its logprob, its rank, `most` alternatives and their logprobs."""
    (rows, width), settings = logits.shape, arguments[0]
    block = min(max(power_of_two(width), 512), 4096)
    grid = rows, ceil_div(width, block)
    scratch = logits.new_empty((rows, 3, width))
    facts = logits.new_empty((*grid, pieces.FACTS.value), dtype=torch.int64)
    results = logits.new_zeros((rows, 3 + 2 * most), dtype=torch.int32)
    sizes = {"BLOCK": block, "num_warps": min(16, block // 128)}
    launch(pieces.edit, grid, logits, *arguments, scratch, facts, width, **sizes)
    sizes["PIECES"] = power_of_two(max(grid[1], 2))
    launch(pieces.weigh, grid, logits, settings, scratch, facts, width, **sizes)
    launch(pieces.shortlist, grid, settings, scratch, facts, width, **sizes)
    launch(draw.finish, (rows,), logits, settings, scratch, facts, results, width, most, **sizes)
    return results
