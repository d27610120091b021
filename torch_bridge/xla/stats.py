"""What a wrapped module has had to do."""

import dataclasses
import logging

log = logging.getLogger("torch_bridge")  # It says why, where the counters say how often.


@dataclasses.dataclass
class Stats:
    """Counters of a wrapped module, over all its methods."""

    traces: int = 0
    """Runs of the model's Python code to capture a graph."""
    compiles: int = 0
    """Programs compiled by XLA."""
    disk_hits: int = 0
    """Programs read from the disk cache instead."""
    specializations: int = 0
    """Captures that read a tensor's value, and so hold only while it is the same."""
    guard_failures: int = 0
    """Runs that were discarded because such a value was different."""
    eager_calls: int = 0
    """Calls that ran in eager PyTorch."""
    breaks: int = 0
    """Times that a call left its programs for a step that only Python can do."""
    host_operators: list[str] = dataclasses.field(default_factory=list)
    """Operators that run in PyTorch on the host, for want of a rule."""
