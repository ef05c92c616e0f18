"""From a config, or the setting `quantization`, to the way that each matrix is quantised."""

from lockstep.workers.model.quantisation.schemes import check_stacks, stack_of, with_schemes
from lockstep.workers.model.quantisation.setting import AT_LOAD, quantised_at_load, with_setting

__all__ = [
    "AT_LOAD",
    "check_stacks",
    "quantised_at_load",
    "stack_of",
    "with_schemes",
    "with_setting",
]
