"""TrainStep: the object that users hold."""

import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from torch_bridge.capture.trace import draw_seed
from torch_bridge.drivers.training import checkpoint, selection
from torch_bridge.drivers.training.blocks import blocks
from torch_bridge.drivers.training.optimizer import Optimizer
from torch_bridge.drivers.training.update import Settings
from torch_bridge.drivers.training.variant import StepVariant
from torch_bridge.errors import BridgeError, Untraceable
from torch_bridge.options import require_switch, with_checked_names
from torch_bridge.signature.arguments import Arguments
from torch_bridge.stages import Call, Core, Program
from torch_bridge.stages.variants import Variants

_ONE_PROGRAM = (
    "A train step is one program. To compile around what only Python can do, call the wrapper and "
    "then backward(), with an optimizer of torch.optim"
)


class TrainStep:
    """`loss = step(*batch)`: forward pass, backward pass and update, as one compiled program.

    It trains the parameters that require a gradient, and returns what `loss_fn` returns, detached.
    New values stay in JAX until the wrapper's `write_back()`. A step that raises changes nothing.

    Args:
        core: The wrapper's, which `JittableModule.train_step` supplies.
        loss_fn: `loss_fn(model, *batch, **keywords)`, in PyTorch. It returns the loss: alone, first
            in a tuple, or under the key "loss".
        optimizer: An optax optimizer. It sees a dict of parameters by name.
        accumulate: Cut each batch into this many parts, which run in turn and take one step.
        remat: Blocks whose activations the backward pass computes again: True for the members of
            each ModuleList and Sequential, or classes or name patterns.
        compute_dtype: "bfloat16" to run `loss_fn` under autocast. Weights keep their dtype.
        seed: For dropout and other random operators. By default it follows `torch.manual_seed`.
        donate: Update the state in place. If False, arrays taken from the wrapper stay valid.
        offload: Keep the inputs of recomputed blocks in the host's memory between the two passes.
    """

    @with_checked_names("train_step")
    def __init__(
        self,
        core: Core,
        loss_fn: Callable[..., Any],
        optimizer: Any,
        *,
        accumulate: int = 1,
        remat: Any = False,
        compute_dtype: Any = None,
        seed: int | None = None,
        donate: bool = True,
        offload: bool = False,
    ) -> None:
        if not callable(loss_fn):
            raise BridgeError("train_step takes a function loss_fn(model, *batch) first")
        if type(accumulate) is not int or accumulate < 1:
            raise BridgeError(f"accumulate={accumulate!r} is not a positive integer")
        if compute_dtype not in (None, "bfloat16", torch.bfloat16, jax.numpy.bfloat16):
            raise BridgeError(f"compute_dtype={compute_dtype!r} is neither None nor 'bfloat16'")
        if seed is not None and not isinstance(seed, (int, np.integer)):
            raise BridgeError(f"seed={seed!r} is not an integer")
        if seed is not None and not -(2**63) <= int(seed) < 2**64:
            raise BridgeError(f"seed={seed!r} is not an integer from -2**63 to 2**64 - 1")
        require_switch("donate", donate)
        require_switch("offload", offload)
        self._core, self._loss_fn = core, loss_fn
        self._optimizer = Optimizer(optimizer, core)
        autocast = compute_dtype is not None
        settings = Settings(accumulate, blocks(core.model, remat), autocast, donate, offload)
        # A copy of torch's generator, so that making a step does not change the data's order.
        generator = torch.Generator().set_state(torch.get_rng_state())
        words = draw_seed(generator if seed is None else generator.manual_seed(int(seed)))
        self._seed: list[int] = core.placement.agreed(words).tolist()
        self._count, self._accumulates = 0, accumulate > 1
        self._variants = Variants(StepVariant, self._optimizer, settings)

    @property
    def count(self) -> int:
        """The number of steps made, including those before a restored checkpoint."""
        return self._count

    @property
    def opt_state(self) -> Any:
        """The optimizer's state, as optax has it. The next step donates its arrays."""
        with self._core.locked():
            return self._optimizer.hand_out(self._optimizer_state())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make one step on a batch."""
        with self._core.locked():
            call = self._call(args, kwargs)
            if any(isinstance(x, jax.ShapeDtypeStruct) for x in call.arguments.tensors):
                raise BridgeError("a step needs a batch with values; lower() takes mere shapes")
            try:
                return self._variants.run(call, lambda step: step.run(call, self._count_step))
            except Untraceable as error:
                error.add_note(_ONE_PROGRAM)
                raise

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The program of a step on such a batch. It needs no values, and allocates no state."""
        with self._core.locked():
            return self._program(args, kwargs).lower().staged

    def compile(self, /, *args: Any, **kwargs: Any) -> jax.stages.Compiled:
        """The executable of a step on such a batch, made ahead of time. It takes no step."""
        with self._core.locked():
            return self._core.compiler.executable(self._program(args, kwargs)).compiled

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write parameters, buffers, optimizer state and random state to a folder.

        The folder's earlier checkpoint is removed only once the new one is whole.
        """
        with self._core.locked():
            slots = selection.saved(self._core.store)
            arrays = {name: slot.readable() for name, slot in slots.items()}
            arrays |= {f"optimizer{name}": x for name, x in self._optimizer_state().items()}
            checkpoint.save(path, arrays, {"count": self._count, "seed": self._seed})

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Continue from a checkpoint, whatever devices it was saved on."""
        with self._core.locked():
            slots = selection.saved(self._core.store)
            self._optimizer.prepare(selection.structs(selection.trained(self._core.store)))
            self._optimizer.take_edits()  # Now, so that they do not override what is restored.
            paths = {f"optimizer{name}": name for name in self._optimizer.structs}
            wanted = selection.structs(slots) | {
                k: self._optimizer.structs[name] for k, name in paths.items()
            }
            arrays, progress = checkpoint.load(path, wanted)
            for name, slot in slots.items():
                slot.advance(arrays[name])
            self._optimizer.adopt({name: arrays[key] for key, name in paths.items()})
            self._count, self._seed = progress["count"], progress["seed"]

    def _optimizer_state(self) -> dict[str, jax.Array]:
        slots = selection.trained(self._core.store)
        self._optimizer.prepare(selection.structs(slots))
        return self._optimizer.arrays(lambda: {name: slot.owned() for name, slot in slots.items()})

    def _program(self, args: Any, kwargs: Any) -> Program:
        call = self._call(args, kwargs)
        call.is_made = False
        return self._variants.run(call, StepVariant.program)

    def _call(self, args: Any, kwargs: Any) -> Call:
        with torch.no_grad():  # A batch gets no gradient.
            arguments = Arguments(args, kwargs)
        if arguments.traced:
            raise BridgeError(
                "a train step is compiled already and keeps state, so it cannot run inside a JAX "
                "transformation. Build a step of your own from torch_bridge.to_jax"
            )
        with torch.enable_grad():
            call = Call(self._core, self._loss_fn, arguments)
        call.loose = [n for n, x in enumerate(arguments.tensors) if not isinstance(x, torch.Tensor)]
        call.fixes_batch = self._accumulates
        call.seed = np.random.SeedSequence([*self._seed, self._count]).generate_state(2)
        return call

    def _count_step(self) -> None:
        self._count += 1
