"""A trace of the model that needs no Python, around which a driver builds its own programs."""

from typing import Any

from torch_bridge.capture.trace import ModelError
from torch_bridge.errors import Untraceable
from torch_bridge.signature.template import Builder
from torch_bridge.stages import Call, Program, Variant, trace
from torch_bridge.xla.status import Status


class Step(Variant):
    """The model on some tokens and a cache."""

    limited = pads = warns = False
    has_other_way = lets_pass = True

    def __init__(self, call: Call) -> None:
        try:
            super().__init__(trace(call, recovers=True))
        except ModelError as failure:
            raise Untraceable(f"the model raised {failure.located()!r}") from failure
        if self.trace.guesses:
            raise Untraceable(f"the code at {self.trace.guesses[0]} reads the value of a tensor")
        if self.trace.writes or self.trace.effects:
            raise Untraceable("the model or a hook changes state in each step")
        weights = range(call.given, call.given + len(call.scan.tensors) + len(call.strays))
        self.computation = call.core.compiler.computation(self.trace.graph, weights)
        self.programs: dict[Any, Program] = {}

    def __call__(self, given: Any, key: Any, status: Status) -> Any:
        """What the traced function returns, from JAX arrays by source."""
        outputs = self.computation(given, key, status)
        return self.returned([outputs[result.position] for result in self.trace.results])

    def returned(self, results: list[Any]) -> Any:
        """The same with these in the places of its tensors."""
        return Builder(results, self.trace.code, lambda _: None).build(self.trace.template)
