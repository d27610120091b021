"""TrainStep: the object that users hold. It finds the program for each batch."""

import collections
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch

from torch_bridge.capture.trace import draw_seed
from torch_bridge.drivers.training import batches, checkpoint, selection
from torch_bridge.drivers.training.optimizer import Optimizer
from torch_bridge.drivers.training.program import Settings
from torch_bridge.drivers.training.remat import blocks
from torch_bridge.drivers.training.variant import Variant
from torch_bridge.errors import BridgeError
from torch_bridge.signature.arguments import Arguments
from torch_bridge.stages.engine import MOST_KEYS, Engine
from torch_bridge.stages.frame import Frame
from torch_bridge.stages.recompiles import Key, difference
from torch_bridge.stages.writes import interrupts_deferred
from torch_bridge.xla.mode import program_mode


class TrainStep:
    """`loss = step(*batch)`: forward pass, backward pass and update, as one compiled program.

    It trains the parameters that require a gradient, and returns what `loss_fn` returns, detached.
    New values stay in JAX until the wrapper's `write_back()`. A step that raises changes nothing.

    Args:
        engine: The wrapper's, which `JittableModule.train_step` supplies.
        loss_fn: `loss_fn(model, *batch, **keywords)`, in PyTorch. It returns the loss: alone, first
            in a tuple, or under the key "loss".
        optimizer: An optax optimizer. It sees a dict of parameters by name.
        accumulate: Cut each batch into this many parts, and average their gradients.
        remat: Blocks whose activations the backward pass computes again: True for the members of
            each ModuleList and Sequential, or classes or name patterns.
        compute_dtype: "bfloat16" to run `loss_fn` under autocast. Weights keep their dtype.
        seed: For dropout and other random operators. By default it follows `torch.manual_seed`.
        donate: Update the state in place. If False, arrays taken from the wrapper stay valid.
    """

    def __init__(
        self,
        engine: Engine,
        loss_fn: Callable[..., Any],
        optimizer: Any,
        *,
        accumulate: int = 1,
        remat: Any = False,
        compute_dtype: Any = None,
        seed: int | None = None,
        donate: bool = True,
    ) -> None:
        if not callable(loss_fn):
            raise BridgeError("train_step takes a function loss_fn(model, *batch) first")
        if type(accumulate) is not int or accumulate < 1:
            raise BridgeError(f"accumulate={accumulate!r} is not a positive integer")
        if compute_dtype not in (None, "bfloat16", torch.bfloat16, jax.numpy.bfloat16):
            raise BridgeError(f"compute_dtype={compute_dtype!r} is neither None nor 'bfloat16'")
        if seed is not None and not isinstance(seed, (int, np.integer)):
            raise BridgeError(f"seed={seed!r} is not an integer")
        self._engine, self._loss_fn = engine, loss_fn
        self._optimizer = Optimizer(optimizer, engine.store.placement)
        autocast = compute_dtype is not None
        self._settings = Settings(accumulate, blocks(engine.model, remat), autocast, donate)
        # A copy of torch's generator, so that making a step does not change the data's order.
        generator = torch.Generator().set_state(torch.get_rng_state())
        words = draw_seed(generator if seed is None else generator.manual_seed(int(seed)))
        if batches.spans_processes(engine.store.placement):
            from jax.experimental import multihost_utils

            words = multihost_utils.broadcast_one_to_all(words)
        self._seed: list[int] = words.tolist()
        self._count = 0
        self._variants: dict[Key, list[Variant]] = {}
        self._captures: collections.Counter[Any] = collections.Counter()
        self._last_key: Key | None = None

    @property
    def count(self) -> int:
        """The number of steps made, including those before a restored checkpoint."""
        return self._count

    @property
    def opt_state(self) -> Any:
        """The optimizer's state, as optax has it. The next step donates its arrays."""
        with self._locked():
            return self._optimizer.hand_out(self._optimizer_state())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make one step on a batch."""
        with self._locked():
            frame, key = self._frame(args, kwargs)
            if any(isinstance(x, jax.ShapeDtypeStruct) for x in frame.arguments.tensors):
                raise BridgeError("a step needs a batch with values; lower() takes mere shapes")
            variants = self._variants.get(key, [])
            for variant in variants:
                if variant.strays.unchanged():
                    failed, result = variant.run(frame, self._count_step)
                    if failed is None:
                        variants.sort(key=lambda other: other is not variant)
                        return result
            failed, result = self._add_variant(frame, key).run(frame, self._count_step)
            if failed is not None:
                raise BridgeError(
                    f"the code at {failed} reads a value that differs between the parts of the "
                    "batch, or between PyTorch and XLA. Use torch.where or torch.cond there"
                )
            return result

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The program of a step on such a batch. It needs no values, and allocates no state."""
        with self._locked():
            return self._prepared(args, kwargs).program.lower()

    def compile(self, /, *args: Any, **kwargs: Any) -> jax.stages.Compiled:
        """The executable of a step on such a batch, made ahead of time. It takes no step."""
        with self._locked():
            return self._prepared(args, kwargs).executable()

    def _prepared(self, args: Any, kwargs: Any) -> Variant:
        frame, key = self._frame(args, kwargs)
        variant = self._variants[key][0] if key in self._variants else self._add_variant(frame, key)
        self._optimizer.prepare(variant.params)
        return variant

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write parameters, buffers, optimizer state and random state to a folder.

        The folder's earlier checkpoint is removed only once the new one is whole.
        """
        with self._locked():
            slots = selection.saved(self._engine.store)
            arrays = {name: slot.readable() for name, slot in slots.items()}
            arrays |= {f"optimizer{name}": x for name, x in self._optimizer_state().items()}
            checkpoint.save(path, arrays, {"count": self._count, "seed": self._seed})

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Continue from a checkpoint, whatever devices it was saved on."""
        with self._locked():
            slots = selection.saved(self._engine.store)
            self._optimizer.prepare(selection.structs(selection.trained(self._engine.store)))
            paths = {f"optimizer{name}": name for name in self._optimizer.structs}
            wanted = selection.structs(slots) | {
                k: self._optimizer.structs[name] for k, name in paths.items()
            }
            arrays, progress = checkpoint.load(path, wanted)
            with interrupts_deferred():
                for name, slot in slots.items():
                    slot.advance(arrays[name])
                self._optimizer.adopt({name: arrays[key] for key, name in paths.items()})
                self._count, self._seed = progress["count"], progress["seed"]

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._engine.lock, program_mode():
            self._engine.store.take_edits()
            yield

    def _optimizer_state(self) -> dict[str, jax.Array]:
        slots = selection.trained(self._engine.store)
        self._optimizer.prepare(selection.structs(slots))
        params = {name: slot.owned() for name, slot in slots.items()}
        return self._optimizer.arrays(params, self._engine.compiler.compile)

    def _frame(self, args: Any, kwargs: Any) -> tuple[Frame, Key]:
        with torch.no_grad():  # A batch gets no gradient.
            arguments = Arguments(args, kwargs)
        if arguments.traced:
            raise BridgeError(
                "a train step is compiled already and keeps state, so it cannot run inside a JAX "
                "transformation. Build a step of your own from torch_bridge.to_jax"
            )
        with torch.enable_grad():
            frame, key = self._engine.frame(self._loss_fn, arguments)
        frame.seed = np.random.SeedSequence([*self._seed, self._count]).generate_state(2)
        return frame, key

    def _add_variant(self, frame: Frame, key: Key) -> Variant:
        engine, arguments = self._engine, frame.arguments
        if self._captures[arguments.specs] >= engine.options.max_variants:
            assert self._last_key is not None
            known = self._variants.get(key)
            lines = known[0].program.trace.guesses if known else ()
            reason = (
                f"the value read at {lines[0]} changed"
                if lines
                else difference(self._last_key, key)
            )
            raise BridgeError(
                f"steps on batches of this shape have needed max_variants="
                f"{engine.options.max_variants} programs; this time {reason}. Pass a number that "
                "changes often as a 0-d tensor, and return tensors rather than calling .item()"
            )
        variant = Variant(engine, self._loss_fn, frame, self._optimizer, self._settings)
        engine.stats.specializations += bool(variant.program.trace.guesses)
        self._captures[arguments.specs] += 1
        self._last_key = key
        self._variants.setdefault(key, []).insert(0, variant)
        if len(self._variants) > MOST_KEYS:
            del self._variants[next(iter(self._variants))]
        return variant

    def _count_step(self) -> None:
        self._count += 1
