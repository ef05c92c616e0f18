"""Grammars, through llguidance. A driver follows them and sends the ranks their masks.

llguidance cannot be interrupted, and some grammars exhaust its stack or the host's memory. So it
runs only in helper processes, one for each grammar in use, beside the steps.
"""

from lockstep.cluster.grammar.following import Grammars
from lockstep.cluster.grammar.messages import Lexicon, with_prefill
from lockstep.cluster.grammar.trial import Trials, lark_from_gbnf

__all__ = ["Grammars", "Lexicon", "Trials", "lark_from_gbnf", "with_prefill"]
