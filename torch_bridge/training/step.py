"""TrainStep: finds the program for a batch, runs it, and adopts the state that it returns."""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch

from torch_bridge.capture.trace import ModelError, Trace, draw_seed
from torch_bridge.dtypes import exact_dtype
from torch_bridge.errors import BridgeError
from torch_bridge.functional import state
from torch_bridge.functional.pure import CUSTOMARY
from torch_bridge.runtime import delivery
from torch_bridge.runtime.eager import located
from torch_bridge.runtime.engine import MOST_KEYS, Engine
from torch_bridge.runtime.frame import Frame
from torch_bridge.runtime.overlap import OverlapCheck
from torch_bridge.runtime.recompiles import Key, difference
from torch_bridge.runtime.writes import interrupts_deferred
from torch_bridge.signature.arguments import Arguments
from torch_bridge.state.convert import to_torch
from torch_bridge.state.slot import Slot
from torch_bridge.state.store import BUFFERS, PARAMS
from torch_bridge.state.watch import Geometry
from torch_bridge.training import batches, checkpoint
from torch_bridge.training.optimizer import Optimizer
from torch_bridge.training.program import Settings, State, StepProgram
from torch_bridge.training.remat import blocks


@dataclasses.dataclass
class _Variant:
    program: StepProgram
    strays: Geometry
    overlap: OverlapCheck
    params: dict[str, jax.ShapeDtypeStruct]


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
        self._engine, self._loss_fn, self._autocast = engine, loss_fn, compute_dtype is not None
        self._optimizer = Optimizer(optimizer, engine.store.placement)
        self._settings = Settings(accumulate, blocks(engine.model, remat), donate)
        # A copy of torch's generator, so that making a step does not change the data's order.
        generator = torch.Generator().set_state(torch.get_rng_state())
        words = draw_seed(generator if seed is None else generator.manual_seed(int(seed)))
        self._distributed = batches.spans_processes(engine.store.placement)
        if self._distributed:
            from jax.experimental import multihost_utils

            words = multihost_utils.broadcast_one_to_all(words)
        self._seed: list[int] = words.tolist()
        self._count = 0
        self._variants: dict[Key, list[_Variant]] = {}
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
            return self._optimizer.tree(self._optimizer_state())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make one step on a batch."""
        with self._locked():
            frame, key = self._frame(args, kwargs)
            if any(isinstance(x, jax.ShapeDtypeStruct) for x in frame.arguments.tensors):
                raise BridgeError("a step needs a batch with values; lower() takes mere shapes")
            variants = self._variants.get(key, [])
            for variant in variants:
                if variant.strays.unchanged():
                    failed, result = self._run(variant, frame)
                    if failed is None:
                        variants.sort(key=lambda other: other is not variant)
                        return result
            failed, result = self._run(self._add_variant(frame, key), frame)
            if failed is not None:
                raise BridgeError(
                    f"the code at {failed} reads a value that differs between the parts of the "
                    "batch, or between PyTorch and XLA. Use torch.where or torch.cond there"
                )
            return result

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The program of a step on such a batch. It needs no values, and allocates no state."""
        with self._locked():
            frame, key = self._frame(args, kwargs)
            variant = (
                self._variants[key][0] if key in self._variants else self._add_variant(frame, key)
            )
            self._optimizer.prepare(variant.params)
            return variant.program.lower()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write parameters, buffers, optimizer state and random state to a folder.

        The folder's earlier checkpoint is removed only once the new one is whole.
        """
        with self._locked():
            arrays = {name: slot.readable() for name, slot in self._slots().items()}
            arrays |= {f"optimizer{name}": x for name, x in self._optimizer_state().items()}
            checkpoint.save(path, arrays, {"count": self._count, "seed": self._seed})

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Continue from a checkpoint, whatever devices it was saved on."""
        with self._locked():
            slots = self._slots()
            self._optimizer.prepare(_structs(self._trainable()))
            paths = {f"optimizer{name}": name for name in self._optimizer.structs}
            wanted = _structs(slots) | {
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
        with self._engine.lock, jax.enable_x64():
            self._engine.store.take_edits()
            yield

    def _slots(self) -> dict[str, Slot]:
        store = self._engine.store
        named = {
            f"{kind}[{n!r}]": s for kind in (PARAMS, BUFFERS) for n, s in store.slots(kind).items()
        }
        return _once(named)

    def _trainable(self) -> dict[str, Slot]:
        slots = _once(self._engine.store.slots(PARAMS))
        trainable = {name: slot for name, slot in slots.items() if slot.tensor.requires_grad}
        if not trainable:
            raise BridgeError(
                "no parameter of the model requires a gradient, so none can be trained"
            )
        return trainable

    def _optimizer_state(self) -> dict[str, jax.Array]:
        slots = self._trainable()
        self._optimizer.prepare(_structs(slots))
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

    def _add_variant(self, frame: Frame, key: Key) -> _Variant:
        engine, parts, arguments = self._engine, self._settings.accumulate, frame.arguments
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
        slots = self._trainable()
        split = batches.examples(arguments, parts, engine.store.placement)
        trace = self._capture(frame, split)
        frame.strays = trace.strays
        if trace.guesses and engine.options.strict:
            raise BridgeError(
                f"the code at {trace.guesses[0]} depends on the value of a tensor, and strict=True "
                "forbids specialising to it. Use torch.where or torch.cond there"
            )
        if parts > 1 and (trace.effects or any(w.source < frame.given for w in trace.writes)):
            raise BridgeError(
                "loss_fn assigns to Python objects or writes to its arguments, which accumulate= "
                "cannot repeat for each part. Accumulate over steps, with optax.MultiSteps"
            )
        sources = state.sources(frame)
        trained = {name: sources[id(slot.tensor)] for name, slot in slots.items()}
        program = StepProgram(
            trace, frame, trained, split, self._optimizer, engine.compiler, self._settings
        )
        if self._settings.donate:
            changed = (*trained.values(), *(n for n in program.written if n >= frame.given))
            engine.store.refuse_double_donation({id(frame.tensor(number)) for number in changed})
        variant = _Variant(program, Geometry(trace.strays), OverlapCheck(trace), _structs(slots))
        engine.stats.specializations += bool(trace.guesses)
        self._captures[arguments.specs] += 1
        self._last_key = key
        self._variants.setdefault(key, []).insert(0, variant)
        if len(self._variants) > MOST_KEYS:
            del self._variants[next(iter(self._variants))]
        return variant

    def _capture(self, frame: Frame, split: list[int]) -> Trace:
        def attempt(dtypes: Any) -> Trace:
            with torch.no_grad():
                part = batches.first_part(frame.arguments, split, self._settings.accumulate, dtypes)
            seen = Frame(frame.store, part, frame.scan)
            seen.seed = frame.seed
            with contextlib.ExitStack() as modes:
                modes.enter_context(torch.enable_grad())
                devices = {"cpu", *(t.device.type for t in frame.scan.tensors)} - {"meta"}
                for device in devices if self._autocast else ():
                    modes.enter_context(torch.autocast(device, torch.bfloat16))
                return self._engine.capture(self._loss_fn, seen)

        arrays = [x for x in frame.arguments.tensors if not isinstance(x, torch.Tensor)]
        try:
            if any(x.dtype in (np.int32, np.float64) for x in arrays):
                with contextlib.suppress(ModelError):
                    return attempt({})
            return attempt(CUSTOMARY)
        except ModelError as failure:
            raise located(failure.__cause__ or failure, failure) from failure.__cause__

    def _run(self, variant: _Variant, frame: Frame) -> tuple[str | None, Any]:
        """The result, or the line at which a value was not what the variant is specialised to."""
        program, compiler, store = variant.program, self._engine.compiler, frame.store
        frame.strays = program.trace.strays
        if program.trace.writes:
            variant.overlap(frame)
        self._optimizer.prepare(variant.params)
        slots = {n: store.slot(frame.tensor(n)) for n in program.layouts if n >= frame.given}
        if program.executable is None:
            if self._distributed:
                values = {f"argument {n}": x for n, x in enumerate(frame.arguments.tensors)}
                values |= {
                    s.name or f"tensor {n}": s.tensor for n, s in slots.items() if not s.ahead
                }
                batches.require_same_everywhere(values)
            options = compiler.xla_options(program.graph)
            program.executable = compiler.compile(program.lower(), options)

        def array(number: int, donated: bool) -> Any:
            if number in slots:
                return slots[number].owned() if donated else slots[number].readable()
            place = store.placement.own if donated else store.placement.lend
            return place(frame.tensor(number), program.layouts[number].sharding)

        params = {name: array(number, True) for name, number in program.trained.items()}
        written = {number: array(number, True) for number in program.written}
        read = {number: array(number, False) for number in program.read}
        before = State(params, self._optimizer.arrays(params, compiler.compile), written)
        with interrupts_deferred():
            after, results, status = program.executable(before, read, frame.seed)
            failed, observed = np.asarray(status.addressable_data(0)).tolist()
            self._adopt(program, frame, slots, after, advanced=failed < 0)
        if failed < 0:
            return None, _deliver(frame, program.trace, after.written, results)
        condition = program.conditions[int(failed)]
        if condition.error is not None:
            raise condition.failure(observed)
        self._engine.stats.guard_failures += 1
        return condition.where, None

    def _adopt(
        self,
        program: StepProgram,
        frame: Frame,
        slots: dict[int, Slot],
        after: State,
        advanced: bool,
    ) -> None:
        self._optimizer.adopt(after.optimizer)
        arrays = after.written | {n: after.params[name] for name, n in program.trained.items()}
        for number, array in arrays.items():
            slot, tensor = slots.get(number), frame.tensor(number)
            if slot is None:
                if advanced and isinstance(tensor, torch.Tensor):
                    tensor.detach().copy_(to_torch(array, tensor.device))
            elif not advanced:
                slot.rebind(array)
            else:
                slot.advance(array)
                if slot.name is None and not tensor.is_meta:  # The user reads it directly.
                    slot.write_back()
        self._count += advanced


def _deliver(frame: Frame, trace: Trace, written: Any, results: Any) -> Any:
    outputs = {result.position: array for result, array in zip(trace.results, results)}
    if frame.arguments.from_jax:
        outputs |= {write.position: written.get(write.source) for write in trace.writes}
        return delivery.deliver_arrays(frame, trace, outputs)  # type: ignore[arg-type]
    tensors = [to_torch(array, result.device) for result, array in zip(trace.results, results)]
    for number, result in enumerate(trace.results if trace.effects else ()):
        if result.same_as is not None and isinstance(frame.tensor(result.same_as), torch.Tensor):
            tensors[number] = frame.tensor(result.same_as)
    return delivery.deliver(frame, trace, tensors)


def _once(slots: dict[str, Slot]) -> dict[str, Slot]:
    """Each slot under its first name, even if parameters are not deduplicated."""
    first = {slot: name for name, slot in reversed(slots.items())}
    return {name: slot for name, slot in slots.items() if first[slot] == name}


def _structs(slots: dict[str, Slot]) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        name: jax.ShapeDtypeStruct(s.tensor.shape, exact_dtype(s.tensor.dtype), sharding=s.sharding)
        for name, s in slots.items()
    }
