"""What a request may ask for, and how its options become inputs of a step."""

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from torch_bridge.drivers.generation import scores
from torch_bridge.errors import BridgeError


class _Option(NamedTuple):
    function: Callable[..., Any]
    neutral: float  # As its link has it.
    allows: Callable[[float], bool]
    wanted: str
    number: Callable[[float], float] = lambda value: value


_ALL = 2.0**31
# In the order in which transformers applies them.
_OPTIONS = {
    "temperature": _Option(scores.scale, 1, lambda x: 0 <= x < math.inf, "0 or more"),
    "top_k": _Option(
        scores.top_k, _ALL, lambda x: x >= 0 and x % 1 == 0, "a whole number, or 0 for all",
        lambda x: min(x, _ALL) or _ALL,
    ),
    "top_p": _Option(scores.top_p, 0, lambda x: 0 <= x <= 1, "from 0 to 1", lambda x: 1 - x),
    "min_p": _Option(scores.min_p, 0, lambda x: 0 <= x <= 1, "from 0 to 1"),
}  # fmt: skip


class Sampling:
    """The manager's processors, in the place of its own list. Any request may set any option."""

    tensors_required = 0
    supported_keys: ClassVar = dict.fromkeys(_OPTIONS, float) | {
        "top_k": int,
        "do_sample": bool,
    }

    def __init__(self, processors: Sequence[Any], samples: bool) -> None:
        for processor in processors:
            if not scores.are_known([processor]) or scores.needs_history(scores.link_of(processor)):
                raise BridgeError(
                    f"continuous batching has no {type(processor).__name__} with these settings. "
                    "Leave its option out of the generation config, or use generate"
                )
        self._samples, links = samples, list(map(scores.link_of, processors))
        functions = [option.function for option in _OPTIONS.values()]
        self._defaults = {x.function: x.number for x in links if x.function in functions}
        others = [link for link in links if link.function not in functions]
        self._last = [link for link in others if link.function is scores.normalize]
        self._first = [link for link in others if link.function is not scores.normalize]

    def fill_defaults(self, tensor: Any) -> None:
        """transformers' own steps would keep them in that tensor."""

    def check_kwargs(self, options: dict[str, Any]) -> None:
        """Raise unless they are a request's options. None stands for the manager's."""
        for name, value in options.items():
            if name not in self.supported_keys:
                known = ", ".join(self.supported_keys)
                raise BridgeError(f"a request has no option {name!r}. It may set {known}")
            option = _OPTIONS.get(name)
            is_number = isinstance(value, numbers.Real)
            if option and value is not None and not (is_number and option.allows(value)):
                raise BridgeError(f"{name} has to be {option.wanted}, and is {value!r}")

    def chain(self, rows: Sequence[dict[str, Any]], size: int, vocabulary: int) -> scores.Chain:
        """For `size` rows, of which the first have these options."""
        samples = np.zeros(size, bool)
        values = {name: np.full(size, x.neutral, np.float32) for name, x in _OPTIONS.items()}
        for row, options in enumerate(rows):
            given = {name: value for name, value in options.items() if value is not None}
            asked = given.get("do_sample", self._samples or bool(given))
            if asked and given.get("temperature") != 0 and given.get("top_k") != 1:
                samples[row] = True
                for name, option in _OPTIONS.items():
                    default = self._defaults.get(option.function, option.neutral)
                    values[name][row] = option.number(given[name]) if name in given else default
        links = [
            scores.Link(option.function, values[name])
            for name, option in _OPTIONS.items()
            if (values[name] != option.neutral).any()
        ]
        return scores.chain_of([*self._first, *links, *self._last], samples, vocabulary)


def check_request(request: Any, vocabulary: int, positions: int | None) -> None:
    """Raise for what would fail the step of every request beside it."""
    try:
        tokens = list(map(operator.index, request.initial_tokens))
    except TypeError:
        raise BridgeError("a prompt has to be a flat list of token ids") from None
    if not tokens:
        raise BridgeError("the prompt is empty. Give it at least one token")
    if (wrong := next((x for x in tokens if not 0 <= x < vocabulary), None)) is not None:
        raise BridgeError(f"the prompt has the token {wrong}, and the model has {vocabulary}")
    if positions is not None and len(tokens) > positions:
        raise BridgeError(
            f"the prompt has {len(tokens)} tokens, and the model {positions} positions. Shorten it"
        )
    most = request.max_new_tokens
    if most is not None and not (isinstance(most, numbers.Integral) and int(most) > 0):
        raise BridgeError(f"max_new_tokens has to be a whole number above 0, and is {most!r}")
    request.initial_tokens, request.remaining_prefill_tokens = tokens, tokens[:]
