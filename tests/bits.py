"""What "the same" means: the same token ids and the same logprob bits."""

import hashlib
import struct


def bits(result):
    """Everything in a result that the promise covers. It refuses an empty or failed one."""
    assert result.error is None, result.error
    assert all(output.token_ids for output in result.outputs)

    def table(logprobs):
        return [
            entry and [(token, e.logprob.hex(), e.rank) for token, e in entry.items()]
            for entry in logprobs or ()
        ]

    return table(result.prompt_logprobs), [
        (
            o.token_ids,
            [x.hex() for x in o.token_logprobs],
            table(o.logprobs),
            o.text,
            o.finish_reason,
        )
        for o in result.outputs
    ]


def digest(tokens, logprobs):
    assert tokens
    packed = struct.pack(f"<{len(tokens)}I{len(tokens)}f", *tokens, *logprobs)
    return hashlib.sha256(packed).hexdigest()[:16]


def digests(results):
    return [digest(o.token_ids, o.token_logprobs) for result in results for o in result.outputs]
