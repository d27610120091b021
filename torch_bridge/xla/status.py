"""How a program reports that something did not hold: as the array [condition, observed value].

The condition's number is -1 if all hold. Exports store this layout.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from torch_bridge.errors import BridgeError


@dataclasses.dataclass(frozen=True)
class Condition:
    """Something that has to hold at run time."""

    message: str  # "{}" stands for the observed value.
    where: str
    error: type[BridgeError] | None  # None marks a guard: a guess of capture, not a caller's fault.
    expected: Any = None


class WrongGuess(BridgeError):
    """A value was not what the program is specialised to. Nothing has changed."""

    def __init__(self, guards: Sequence[Condition], observed: float) -> None:
        super().__init__(f"the value read at {guards[-1].where} has changed")
        self.guards, self.observed = guards, observed  # The last guard is the one that failed.


class Status:
    """Collects conditions while JAX traces a function."""

    def __init__(self, conditions: list[Condition] | None = None) -> None:
        self.conditions = [] if conditions is None else conditions
        self._reports: list[tuple[Any, Any, Any]] = []

    def require(self, condition: Condition, ok: Any, value: Any = 0) -> None:
        """The program fails unless the scalar `ok` is true."""
        self._reports.append((len(self.conditions), ok, value))
        self.conditions.append(condition)

    def inner(self) -> "Status":
        """The status of a branch or a loop's body, which has to leave it as `array()`."""
        return Status(self.conditions)

    def include(self, array: jax.Array) -> None:
        """Take over the array of an inner status."""
        self._reports.append((array[0], array[0] < 0, array[1]))

    def array(self) -> jax.Array:
        """The first condition that does not hold, and the value that it saw."""
        array = jnp.array([-1, 0], dtype=float)
        for number, ok, value in reversed(self._reports):
            failed = jnp.stack([jnp.asarray(number, float), jnp.real(value).astype(float)])
            array = jnp.where(ok, array, failed)
        return array


def failure(conditions: Sequence[Condition], array: Any) -> BridgeError | None:
    """The error that a status stands for, if any."""
    failed, observed = np.asarray(array).tolist()
    if failed < 0:
        return None
    *_, condition = so_far = conditions[: int(failed) + 1]
    if condition.error is None:
        return WrongGuess([guard for guard in so_far if guard.error is None], observed)
    shown = int(observed) if observed.is_integer() else observed
    message = condition.message.replace("{}", str(shown))
    return condition.error(f"{message}, at {condition.where}" if condition.where else message)


def raise_failure(conditions: Sequence[Condition], array: Any) -> None:
    """Raise that error: now, or inside a JAX transformation when the caller's program runs."""

    def now(array: Any) -> None:
        if error := failure(conditions, array):
            raise error

    if isinstance(array := jax.lax.stop_gradient(array), jax.core.Tracer):
        jax.lax.cond(array[0] < 0, lambda: None, lambda: jax.debug.callback(now, array))
    else:
        now(array)
