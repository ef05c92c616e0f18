"""From a `config.json` to a spec. Families differ only by the data in `FAMILIES`."""

from lockstep.workers.model.families.reading import read_config
from lockstep.workers.model.families.table import FAMILIES

__all__ = ["FAMILIES", "read_config"]
