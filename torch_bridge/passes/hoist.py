"""Takes work that depends only on weights out of the program, to be done once."""

import dataclasses
from typing import Any

from torch import fx


@dataclasses.dataclass(frozen=True)
class Derived:
    """The source of a placeholder that is the one output of `graph`, a function of weights."""

    digest: str
    sources: tuple[Any, ...]
    graph: fx.Graph = dataclasses.field(compare=False, repr=False)
