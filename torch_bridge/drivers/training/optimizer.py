"""An optax optimizer over named parameters, with its state laid out as they are."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from torch_bridge.drivers.training.edits import Edits, Structs
from torch_bridge.errors import BridgeError, missing_extra
from torch_bridge.stages import Core
from torch_bridge.xla.executable import Lowered


class Optimizer:
    """Holds the state, flat and by path. Its methods expect x64 to be on."""

    def __init__(self, transformation: Any, core: Core) -> None:
        try:
            import optax
        except ImportError:
            raise missing_extra("train_step", "optax", "train") from None
        if not all(callable(getattr(transformation, name, None)) for name in ("init", "update")):
            raise BridgeError(
                "train_step takes an optax optimizer, such as optax.adamw(1e-3), "
                f"not a {type(transformation).__name__}"
            )
        if not isinstance(transformation, optax.GradientTransformation):  # As MultiSteps is not.
            transformation = optax.GradientTransformation(
                transformation.init, transformation.update
            )
        self._optax = optax.with_extra_args_support(transformation)
        self._core, self._whole = core, core.placement.whole
        self.is_initial = True  # Whether the state could be made again.
        self._params: Structs | None = None
        self._structure: Any = None
        self._owners: dict[str, str | None] = {}
        self.structs: dict[str, jax.ShapeDtypeStruct] = {}
        self._arrays: dict[str, jax.Array] = {}
        self._edits = Edits()

    def prepare(self, params: Structs) -> None:
        """Lay the state out for these parameters, without allocating it. What exists is moved."""
        if params == self._params:
            return
        shapes = {name: jax.ShapeDtypeStruct(p.shape, p.dtype) for name, p in params.items()}
        leaves, structure = jax.tree.flatten_with_path(jax.eval_shape(self._optax.init, shapes))
        self._params, self._structure, self._owners, self.structs = None, structure, {}, {}
        for path, leaf in leaves:
            keys = [getattr(step, "key", None) for step in reversed(path)]
            owner = next((key for key in keys if key in params), None)
            alike = owner is not None and params[owner].shape == leaf.shape
            sharding = params[owner].sharding if owner is not None and alike else self._whole
            name = jax.tree_util.keystr(path)
            self._owners[name] = owner
            self.structs[name] = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
        for name, struct in self.structs.items():
            if name in self._arrays and self._arrays[name].shape == struct.shape:
                self._arrays[name] = self._core.placement.move(self._arrays[name], struct.sharding)
        self._params = params

    def arrays(self, params: Callable[[], dict[str, jax.Array]]) -> dict[str, jax.Array]:
        """The state. What is there stays when parameters are frozen, thawed or added."""
        self.take_edits()
        kept = {
            name: array
            for name, struct in self.structs.items()
            if (array := self._arrays.get(name)) is not None
            and (array.shape, array.dtype) == (struct.shape, struct.dtype)
        }
        if any(array.is_deleted() for array in kept.values()):
            if not self.is_initial:
                raise BridgeError(
                    "the optimizer's state was deleted, by a donation outside the step or a step "
                    "that failed on the device. Restore a checkpoint, or make a new train step"
                )
            kept = {}
        if new := {name: struct for name, struct in self.structs.items() if name not in kept}:

            def initialize(params: Any) -> Any:
                state = self._flat(self._optax.init(params))
                # An optimizer may start from the parameters themselves, which are donated too.
                return [], [jnp.copy(state[name]) for name in new], None

            layouts: Any = [], [struct.sharding for struct in new.values()], None
            staged = jax.jit(initialize, out_shardings=layouts).lower(self._params)
            executable = self._core.compiler.compile(Lowered(staged, (), {}))
            kept.update(zip(new, self._core.runner.run(executable, [params()])))
        self._arrays = kept
        return kept

    def hand_out(self, arrays: Mapping[str, Any]) -> Any:
        """The state as a tree whose entries the user may assign, such as `hyperparams`."""
        tree = self.tree(arrays)
        self._edits.watch(tree)
        return tree

    def take_edits(self) -> None:
        """Bring in what the user has assigned in the trees that were handed out."""
        if edits := self._edits.take(self.structs):
            self.adopt(self._arrays | edits)

    def adopt(self, arrays: dict[str, jax.Array]) -> None:
        """Make these arrays the state."""
        self._arrays, self.is_initial = arrays, False

    def tree(self, arrays: Mapping[str, Any]) -> Any:
        """A flat state as optax has it."""
        return jax.tree.unflatten(self._structure, [arrays[name] for name in self.structs])

    def _flat(self, state: Any) -> dict[str, Any]:
        pairs = zip(self.structs.items(), jax.tree.leaves(state), strict=True)
        return {name: _as(leaf, struct) for (name, struct), leaf in pairs}

    def update(
        self, params: dict[str, Any], gradients: Mapping[str, Any], state: Any, loss: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The next parameters and state. As in torch.optim, one without a gradient is skipped."""
        filled = {name: gradients.get(name, jnp.zeros_like(p)) for name, p in params.items()}
        updates, tree = self._optax.update(filled, self.tree(state), params, value=loss)
        moved = {name: _as(params[name] + updates[name], params[name]) for name in gradients}
        idle = {
            n: state[n] for n, owner in self._owners.items() if owner and owner not in gradients
        }
        return params | moved, self._flat(tree) | idle


def _as(value: Any, like: Any) -> Any:
    """In 64-bit mode, a schedule or a Python number can widen what optax computes."""
    is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
    return value if is_key else jax.lax.convert_element_type(value, like.dtype)
