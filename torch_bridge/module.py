"""JittableModule: the nn.Module that users hold."""

import copy
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import torch
from torch import nn

from torch_bridge.capture.trace import is_capturing
from torch_bridge.compat import torch_private
from torch_bridge.drivers.calling.calls import functional_call, make_call, prepare
from torch_bridge.drivers.calling.precompile import precompile
from torch_bridge.drivers.generation.entry import generate, run_of
from torch_bridge.drivers.generation.precompile import precompile_generate
from torch_bridge.drivers.torchax import Entries, call_among_torchax, is_involved, is_moved
from torch_bridge.errors import BridgeError
from torch_bridge.options import Options, with_checked_names
from torch_bridge.pretrained.attributes import passed_on, passes_for
from torch_bridge.stages import Core, Method, resolve
from torch_bridge.state.buffers import Buffers
from torch_bridge.state.store import BUFFERS, PARAMS
from torch_bridge.xla.stats import Stats


class JittableModule(nn.Module):
    """Runs an unmodified PyTorch module on JAX, through one compiled program for each call.

    Torch tensors in give torch tensors out; JAX or NumPy arrays in give JAX arrays out. The
    wrapper follows the original module, and passes on its attributes.

    Args:
        model: The module. It is neither copied nor changed.
        extra_jit_args: Arguments for `jax.jit`. Positions count `(params, buffers, *args)`.
        dedup_parameters: Store a tensor that has several names once, under the first.
        device: A JAX device, or a name such as "cpu" or "cuda:1". Defaults to JAX's default.
        mesh: A `jax.sharding.Mesh` to run on, instead of one device.
        sharding: With a mesh, "auto", "data", "fsdp", or a mapping of patterns to PartitionSpecs.
        write_back: Copy changed buffers to the original module after each call with tensors.
        checks: Raise on an index or a class out of range, as eager PyTorch does.
        strict: Refuse the slow paths: host operators, value guards and eager calls.
        max_variants: How many programs one set of shapes may need before calls run eagerly.
        buckets: The axes to pad from the first call on: "auto", or a mapping. False pads none.
        kernels: "auto", "xla" or "pallas": what runs matrix products and attention.
        precision: "bfloat16" to compute products in it, or "int8" to store weights in it.
        cache_dir: A folder for compiled programs. Defaults to $TORCH_BRIDGE_CACHE_DIR.
        skip_passes: The names of graph passes to leave out, to find the one behind a fault.
        dump_passes: A folder that gets each graph as text, after each pass.
    """

    _model: nn.Module
    _core: Core
    _forward: Callable[..., Any]  # The compiled form of `forward`, which a library may replace.
    _jitted: dict[str, Callable[..., Any]]
    _entries: Entries | None  # For a module that is used as torchax would have it.
    _like_torchax = False

    @with_checked_names("JittableModule")
    def __init__(
        self,
        model: nn.Module,
        extra_jit_args: Mapping[str, Any] | None = None,
        dedup_parameters: bool = True,
        *,
        device: Any = None,
        mesh: Any = None,
        sharding: Any = None,
        write_back: bool = True,
        checks: bool = True,
        strict: bool = False,
        max_variants: int = 16,
        buckets: Any = None,
        kernels: str = "auto",
        precision: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        skip_passes: Any = (),
        dump_passes: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise BridgeError(
                f"JittableModule wraps a torch.nn.Module, not {type(model).__name__}. "
                "To wrap a function, call it in the forward of a small module"
            )
        options = Options(
            {} if extra_jit_args is None else extra_jit_args, dedup_parameters, device, mesh,
            sharding, write_back, checks, strict, max_variants, buckets, kernels, precision,
            cache_dir, skip_passes, dump_passes,
        )  # fmt: skip
        self._wrap(model, options)

    def _wrap(self, model: nn.Module, options: Options) -> None:
        if isinstance(model, JittableModule):
            model.write_back()
            model = model._model
        nn.Module.__init__(self)
        # One set of children and tensors, so that names and state dicts are the original's.
        owner = vars(model).get(torch_private.TRACED_MODULE, model)
        vars(self).update({name: vars(owner)[name] for name in torch_private.TABLES})
        del vars(self)["training"]
        core = Core(model, options)
        entries = Entries(core) if self._like_torchax or is_moved(model) else None
        vars(self).update(_model=model, _core=core, _jitted={}, _entries=entries)
        vars(self)["forward"] = vars(self)["_forward"] = self._compiled("forward")
        if passes_for(model):
            vars(self)["__module__"] = type(model).__module__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A library's model keeps its class, by which the library decides how to treat it."""
        model = vars(self).get("_model")
        return type(model) if passes_for(model) else type(self)

    def _compiled(self, name: str) -> Callable[..., Any]:
        """The compiled form of a method, with its signature, which transformers reads."""
        method = getattr(self._model, name, None) if isinstance(name, str) else None
        if not callable(method):
            raise BridgeError(f"{type(self._model).__name__} has no method {name!r}")
        call = functools.partial(_call, self._core, self._entries or make_call, name)
        try:
            call.__signature__ = inspect.signature(method)  # type: ignore[attr-defined]
        except (TypeError, ValueError):
            call.__doc__ = None
        call.__func__ = _unbound(name)  # type: ignore[attr-defined]
        return call

    # Compiled calls

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Hooks for all modules run around the model, inside the program, and not again here.
        forward_hooks = self._forward_hooks or self._forward_pre_hooks
        if forward_hooks or self._backward_hooks or self._backward_pre_hooks:
            return self._call_with_hooks(args, kwargs)
        return self._forward(*args, **kwargs)

    def _call_with_hooks(self, args: Any, kwargs: Any) -> Any:
        """The wrapper's own hooks run in Python, around the compiled form of its forward."""
        if self.forward is self._forward:
            return super().__call__(*args, **kwargs)
        twin = object.__new__(nn.Module)
        vars(twin).update(vars(self), forward=self._forward)
        return twin(*args, **kwargs)

    def jittable_call(self, method_name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the model through its compiled program."""
        return _call(self._core, self._entries or make_call, method_name, *args, **kwargs)

    def make_jitted(self, key: str) -> None:
        """From now on, `self.<key>(...)` is compiled too."""
        self._jitted[key] = self._compiled(key)

    def functional_call(
        self, method_or_name: Method, params: Any, buffers: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call a method, or `function(model, ...)`, on the given state. It composes with JAX."""
        core, own = self._core, self._entries is not None
        if own or is_involved((params, buffers, args, kwargs)):
            resolve(core.model, method_or_name)
            state = {**params, **buffers}
            return call_among_torchax(core, method_or_name, args, kwargs, state, keep=own)
        return functional_call(core, method_or_name, params, buffers, args, kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The program that a call with these arguments runs."""
        return prepare(self._core, "forward", args, kwargs, lambda c, v: v.plain(c).lower().staged)

    @property
    def stats(self) -> Stats:
        """Counts of traces, compiles and slow paths."""
        return self._core.stats

    def precompile(self, /, *args: Any, **kwargs: Any) -> None:
        """Compile for these arguments without calling; with `buckets=`, for smaller sizes too."""
        precompile(self._core, args, kwargs)

    def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        """transformers' `generate`, with decoding on the device over a donated cache."""
        if "generate" in self._jitted:
            return self._jitted["generate"](*args, **kwargs)
        return generate(run_of(self._core), args, kwargs)

    def precompile_generate(self, *, max_length: int, batch_size: int = 1) -> None:
        """Compile all that `generate` needs for so many sequences, and so long with the prompt."""
        precompile_generate(self._core, batch_size, max_length)

    def lower_generate(self, /, *args: Any, **kwargs: Any) -> list[jax.stages.Lowered]:
        """The programs that `generate` starts with: any encoder's, the prompt's and the loop's."""
        return generate(run_of(self._core, lowers=True), args, kwargs)

    def train_step(self, loss_fn: Callable[..., Any], optimizer: Any, **options: Any) -> Any:
        """One program for `loss_fn(model, *batch)`, its gradients and an optax optimizer's update.

        See `torch_bridge.drivers.training.step.TrainStep` for the options.
        """
        from torch_bridge.drivers.training.step import TrainStep

        return TrainStep(self._core, loss_fn, optimizer, **options)

    @with_checked_names("export")
    def export(
        self,
        path: str | os.PathLike[str],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        platforms: Sequence[str] = ("cpu", "cuda", "tpu"),
        dynamic_shapes: Any = None,
    ) -> None:
        """Write the call and the weights to a folder, which `load` runs without torch."""
        from torch_bridge.drivers.export.writer import export

        export(self._core, path, args, kwargs, platforms, dynamic_shapes)

    # State

    def load_safetensors(self, path: Any) -> None:
        """Read weights from safetensors files straight to their devices, one at a time."""
        from torch_bridge.pretrained.loading import load_safetensors

        with self._core.locked():
            load_safetensors(self._core.store, path)

    @property
    def params(self) -> dict[str, jax.Array]:
        """The parameters as JAX arrays, under the module's names. Assign to change them."""
        if self._entries is not None:
            return self._entries.current(PARAMS)
        with self._core.locked():
            return self._core.store.hand_out(PARAMS, dict)

    @property
    def buffers(self) -> Buffers:  # type: ignore[override]
        """The buffers as JAX arrays. One that a call changes is donated, and so deleted, by it."""
        if self._entries is not None:
            return self._entries.current(BUFFERS)
        with self._core.locked():
            buffers: Any = self._core.store.hand_out(BUFFERS, Buffers)
        buffers.listing = functools.partial(nn.Module.buffers, self)
        return buffers

    def write_back(self) -> None:
        """Give the original module the wrapper's newer values, after training or JAX calls."""
        self._catch_up()
        if not is_capturing():
            self._core.store.release()

    def _catch_up(self) -> None:
        """`write_back`, but for resident tensors, which are current by themselves."""
        if not is_capturing():
            with self._core.reading():
                self._core.store.write_back()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The original's state dict, with the wrapper's values where they are newer."""
        entries = self._model.state_dict(*args, **kwargs)
        with self._core.reading():
            self._core.store.update_entries(entries)
        return entries

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load into the original module, which the wrapper follows."""
        self._catch_up()
        return self._model.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._catch_up()
        self._model._load_from_state_dict(*args, **kwargs)

    def _named_members(self, *args: Any, **kwargs: Any) -> Any:
        self._catch_up()
        return self._model._named_members(*args, **kwargs)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """The submodules, with current weights. A parent lists its parameters through this."""
        self._catch_up()
        return super().named_modules(*args, **kwargs)

    def named_children(self) -> Any:
        """The direct submodules, with current weights."""
        self._catch_up()
        return super().named_children()

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._catch_up()
        self._model._apply(*args, **kwargs)
        return self

    def train(self, mode: bool = True) -> Self:
        """Set the original module's mode."""
        self._model.train(mode)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or thaw the original's parameters, wherever their values are."""
        self._model.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the original's gradients."""
        self._model.zero_grad(set_to_none)

    # The original's attributes

    def __getattr__(self, name: str) -> Any:
        members = vars(self)
        if "_model" not in members or name in ("__deepcopy__", "__setstate__"):
            raise AttributeError(name)
        if name in members["_jitted"]:
            return members["_jitted"][name]
        return passed_on(self._core, name, self._catch_up)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward" and "_model" in vars(self):
            method = functools.partial(_replaced, value)
            call = functools.partial(_call, self._core, self._entries or make_call, method)
            vars(self).update(forward=value, _forward=call)
        elif "_model" not in vars(self) or name in vars(self):
            object.__setattr__(self, name, value)
        elif name in (PARAMS, BUFFERS) and self._entries is not None:
            self._entries.state[name] = value
        elif name in (PARAMS, BUFFERS):
            with self._core.locked():
                self._core.store.assign(name, value)
        else:
            setattr(self._model, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._model, name)

    def __dir__(self) -> list[str]:
        return sorted({*object.__dir__(self), *dir(self._model)})

    def __repr__(self) -> str:
        return f"JittableModule({self._model!r})"

    # Copies take the model and the options, and compile again.

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        self._catch_up()
        twin = memo[id(self)] = object.__new__(type(self))
        twin._restore(copy.deepcopy(self._model, memo), self._core.options, list(self._jitted))
        if self.forward is not self._forward:
            twin.forward = copy.deepcopy(self.forward, memo)
        return twin

    def __getstate__(self) -> Any:
        self._catch_up()
        return self._model, picklable(self._core.options), list(self._jitted)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (type(self),), self.__getstate__()

    def __setstate__(self, state: Any) -> None:
        self._restore(*state)

    def _restore(self, model: nn.Module, options: Options, jitted: list[str]) -> None:
        self._wrap(model, options)
        for name in jitted:
            self.make_jitted(name)


def wrapped(model: nn.Module, options: Options) -> JittableModule:
    """A wrapper with options that have been checked."""
    wrapper = object.__new__(JittableModule)
    wrapper._wrap(model, options)
    return wrapper


def picklable(options: Options) -> Options:
    """The options with a device's name in its place."""
    if not isinstance(options.device, jax.Device):
        return options
    index = jax.local_devices(backend=options.device.platform).index(options.device)
    return dataclasses.replace(options, device=f"{options.device.platform}:{index}")


def _replaced(forward: Callable[..., Any], _: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _unbound(name: str) -> Callable[..., Any]:
    """The `__func__` of a compiled method, which accelerate wraps and binds again."""
    return lambda self, /, *args, **kwargs: self.jittable_call(name, *args, **kwargs)


def _call(core: Core, caller: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(caller) is Entries:
        return caller(core, method, args, kwargs)
    if is_involved((args, kwargs)):
        return call_among_torchax(core, method, args, kwargs)
    values = (*args, *kwargs.values())
    for value in values:
        if type(value) is not torch.Tensor and hasattr(type(value), "is_sliding"):
            from torch_bridge.drivers.generation.windows import counted_in_tensors

            with counted_in_tensors(values):  # A cache of transformers.
                return caller(core, method, args, kwargs)
    return caller(core, method, args, kwargs)
