"""What a rule knows of its node, and how it reports run-time conditions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from torch_bridge.errors import BridgeError, BridgeIndexError
from torch_bridge.targets import Kernel, Target
from torch_bridge.xla.status import Condition, Status


@dataclasses.dataclass
class Context:
    """The first argument of every rule."""

    target: Target
    out: Any  # A ShapeDtypeStruct for each result, nested as the operator returns them.
    where: str  # The user's source line.
    status: Status
    _key: Callable[[], jax.Array]
    lower: Callable[..., list[Any]]  # lower(graph, inputs, status), for those that hold graphs.

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of the first result."""
        return jax.tree.leaves(self.out)[0].shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the first result."""
        return jax.tree.leaves(self.out)[0].dtype

    @property
    def precision(self) -> jax.lax.Precision:
        """The precision of matrix products and convolutions, after torch's setting."""
        return self.target.precisions[self.target.matmul_precision]

    def has(self, kernel: Kernel) -> bool:
        """Whether the target wants this way of computing."""
        return kernel in self.target.kernels

    def key(self) -> jax.Array:
        """The random key of this node."""
        return self._key()

    def check(
        self, ok: Any, message: str, value: Any = 0, error: type[BridgeError] = BridgeError
    ) -> None:
        """Make the call raise unless all of `ok` holds. The scalar `value` fills "{}"."""
        if self.target.checks:
            self.status.require(Condition(message, self.where, error), jnp.all(ok), value)

    def check_range(self, index: Any, low: Any, high: Any, message: str) -> None:
        """Make the call raise an IndexError unless `low <= index < high` everywhere."""
        if self.target.checks and 0 not in jnp.shape(index):
            index = jnp.asarray(index).astype(int)
            least, most = jnp.min(index), jnp.max(index)
            culprit = jnp.where(least < low, least, most)
            self.check((least >= low) & (most < high), message, culprit, BridgeIndexError)

    def guard(self, observed: Any, expected: Any, ok: Any = None) -> None:
        """Valid only if the scalar `observed` is what capture saw; else the call is redone.

        Every rule whose result's shape depends on values has to call this. `ok` replaces the
        test for equality.
        """
        condition = Condition("a value is {}", self.where, None, expected)
        self.status.require(condition, observed == expected if ok is None else ok, observed)
