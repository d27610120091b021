"""The one path that every driver takes, from a call to its committed result, and its types."""

from torch_bridge.stages.call import Call, Method, resolve
from torch_bridge.stages.core import Core
from torch_bridge.stages.execution import execute
from torch_bridge.stages.program import Computation, Donation, Program
from torch_bridge.stages.tracing import trace
from torch_bridge.stages.variants import Variant

__all__ = [
    "Call", "Computation", "Core", "Donation", "Method", "Program", "Variant", "execute", "resolve",
    "trace",
]  # fmt: skip
