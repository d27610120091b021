"""torchax's `JittableModule` and `extract_jax`, on our engine. Only this module knows torchax.

Importing torchax changes PyTorch for the whole process, so only `import_torchax` does that.
"""

import contextlib
import functools
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn, overrides

from torch_bridge import module
from torch_bridge.capture.trace import draw_seed
from torch_bridge.compat import torch_private
from torch_bridge.drivers.functional import calls, pure
from torch_bridge.errors import BridgeError, BridgeWarning, missing_extra
from torch_bridge.ir.dtypes import jax_dtype
from torch_bridge.ops.lowering import key_from_seed
from torch_bridge.options import Options
from torch_bridge.signature.template import Builder, Flattener
from torch_bridge.stages.engine import Engine, Method
from torch_bridge.state.convert import host_copy
from torch_bridge.state.store import BUFFERS, PARAMS

__all__ = ["JittableModule", "extract_jax", "import_torchax"]


def import_torchax() -> ModuleType:
    """Import and return torchax, also on a torch that has dropped operators that it names."""
    if "torchax" not in sys.modules and importlib.util.find_spec("torchax") is None:
        raise missing_extra("torch_bridge.interop.import_torchax", "torchax", "torchax")
    with _lenient(torch_private.Namespace), _lenient(torch_private.Packet):
        import torchax

        torchax.default_env()  # It loads the tables.
    return torchax


class _Absent:
    """A key in torchax's tables that no operator will ever equal. So are its overloads."""

    def __getattr__(self, name: str) -> "_Absent":
        if name.startswith("_"):
            raise AttributeError(name)
        return _Absent()


def _lenient(kind: Any) -> Any:
    find = kind.__getattr__

    def find_or_invent(owner: Any, name: str) -> Any:
        try:
            return find(owner, name)
        except AttributeError:
            asker = sys._getframe(1).f_globals.get("__name__", "")
            if name.startswith("__") or not asker.startswith("torchax"):
                raise
            return _Absent()

    return mock.patch.object(kind, "__getattr__", find_or_invent)


# torchax's tensors and modes


def _is_torchax(value: Any) -> bool:
    return type(value).__module__.startswith("torchax.")


def is_involved(nest: Any) -> bool:
    """Whether torchax is enabled, or a nest of arguments holds one of its tensors."""
    if any(map(_is_torchax, torch_private.dispatch_modes())):
        return True
    flat = Flattener()
    flat.describe(nest)
    return any(map(_is_torchax, flat.tensors))


def is_moved(model: Any) -> bool:
    """Whether this is a module that has been moved with `.to("jax")`."""
    return isinstance(model, nn.Module) and any(_is_torchax(p.tensor) for p in _places(model))


def _names_jax(device: Any) -> bool:
    return isinstance(device, (str, torch.device)) and str(device).partition(":")[0] == "jax"


@contextlib.contextmanager
def _suspended() -> Iterator[None]:
    """Takes torchax's modes off PyTorch's two stacks, and leaves any others in their order."""
    with contextlib.ExitStack() as undo:
        api = torch_private
        for push, pop, modes in (
            (api.push_function_mode, api.pop_function_mode, api.function_modes()),
            (api.push_dispatch_mode, api.pop_dispatch_mode, api.dispatch_modes()),
        ):
            for _ in modes:
                undo.callback(push, pop())
            for mode in modes:
                if not (_is_torchax(mode) or _names_jax(getattr(mode, "device", None))):
                    push(mode)
                    undo.callback(pop)
        yield


class _JaxMeansHere(overrides.TorchFunctionMode):
    """Capture shows the model CPU tensors, so `device="jax"` in its code has to mean the CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if _names_jax(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if func is torch.Tensor.to:
            args = ["cpu" if _names_jax(value) else value for value in args]
        return func(*args, **kwargs)


def _as_array(value: Any) -> Any:
    if _is_torchax(value):
        return value.jax()
    return host_copy(value) if isinstance(value, torch.Tensor) else value


def _narrowed(array: Any) -> Any:
    """The array in a dtype that torchax can compute on: 32 bits wide, unless x64 is on."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    with jax.enable_x64():
        return array.astype(dtype)


def _overwrite(tensor: Any, array: Any) -> None:
    if hasattr(tensor, "apply_jax_"):
        tensor.apply_jax_(lambda _: array)
    else:  # A view of another tensor.
        tensor.update(array)


# State as arguments. torchax's arrays are shared freely, so none of them is ours to keep or donate.


class _Place(NamedTuple):
    """Where a module keeps a tensor."""

    name: str
    holder: dict[str, Any]
    key: str
    tensor: torch.Tensor

    @property
    def kind(self) -> str:
        trained = isinstance(self.tensor, nn.Parameter) and self.tensor.requires_grad
        return PARAMS if trained else BUFFERS


def _places(model: nn.Module) -> list[_Place]:
    return [
        _Place(f"{path}.{key}" if path else key, holder, key, tensor)
        for path, owner in model.named_modules(remove_duplicate=False)
        for holder in (
            torch_private.parameters_of(owner),
            torch_private.buffers_of(owner),
            vars(owner),
        )
        for key, tensor in holder.items()
        if isinstance(tensor, torch.Tensor)
    ]


def _entries(model: nn.Module, dedup: bool) -> list[_Place]:
    """The places that have an entry in `params` or `buffers`."""
    places = _places(model)
    first = {id(place.tensor): place for place in reversed(places)}
    return [p for p in places if not dedup or p.kind == BUFFERS or first[id(p.tensor)] is p]


def _on_state(model: nn.Module, /, *args: Any, _call: Any, **kwargs: Any) -> Any:
    """What the engine captures: a method, while the tensors in `state` stand in the module."""
    method, state, narrow = _call
    places = _places(model)
    if unknown := state.keys() - {place.name for place in places}:
        raise BridgeError(f"{type(model).__name__} has no tensor {min(unknown)!r}")
    tied = {id(p.tensor): state[p.name] for p in reversed(places) if p.name in state}
    given = {p.name: state.get(p.name, tied[id(p.tensor)]) for p in places if id(p.tensor) in tied}
    # Without x64, int64 arrives as int32, which some of PyTorch's operators refuse as an index.
    widened = {n: t.long() for n, t in given.items() if narrow and t.dtype is torch.int32}
    try:
        for place in places:
            if place.name in given:
                place.holder[place.key] = widened.get(place.name, given[place.name])
            elif _is_torchax(place.tensor):
                raise BridgeError(f"params and buffers have no entry for {place.name!r}")
        with _JaxMeansHere():
            if callable(method):
                result = method(model, *args, **kwargs)
            else:
                result = (model if method == "forward" else getattr(model, method))(*args, **kwargs)
        for name, holder, key, _ in places:
            if name in state and holder.get(key) is not state[name]:
                unwritten = holder.get(key) is widened.get(name) and not torch_private.version(
                    holder[key]
                )
                state[name] = state[name] if unwritten else holder[key]
        return result
    finally:
        for place in places:
            place.holder[place.key] = place.tensor


def call(
    engine: Engine, method: Method, args: Any, kwargs: Any, state: Any = None, keep: bool = True
) -> Any:
    """A call among torchax's tensors. Those in `state` get their new values if `keep`."""
    flat, state = Flattener(), dict(state or {})
    template = flat.describe((args, kwargs, state))
    env = next((tensor._env for tensor in flat.tensors if _is_torchax(tensor)), None)
    with _suspended():
        if env is None and all(isinstance(tensor, torch.Tensor) for tensor in flat.tensors):
            if state:
                method, kwargs = _on_state, {**kwargs, "_call": (method, state, False)}
            return engine.call(method, args, kwargs)
        inputs = list(map(_as_array, flat.tensors))
        args, kwargs, arrays = Builder(inputs, flat.code).build(template)
        sent = dict(arrays)
        kwargs["_call"] = method, arrays, not jax.enable_x64.value
        result = _run(engine, args, kwargs, inputs)
        for name, array in arrays.items() if keep else ():
            escapes = _is_traced(array) and not _is_traced(sent[name])
            if array is not sent[name] and _is_torchax(state[name]) and not escapes:
                _overwrite(state[name], _narrowed(array))
        flat = Flattener(arrays=jax.Array)
        template = flat.describe(result)
        results = list(map(_narrowed, flat.tensors))
        if env is not None:
            results = env.j2t_iso(results)
        return Builder(results, flat.code, originals=flat.objects).build(template)


def _is_traced(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer)


def _run(engine: Engine, args: Any, kwargs: dict[str, Any], inputs: list[Any]) -> Any:
    """Through the engine's program, unless JAX is tracing or the caller has sharded the arrays."""
    rng = pure.as_key(kwargs.get("rng"))
    traced = any(map(_is_traced, inputs)) or not calls._outside_jax()
    if rng is not None:
        del kwargs["rng"]
    elif not traced and all(len(x.devices()) == 1 for x in inputs if isinstance(x, jax.Array)):
        return engine.call(_on_state, args, kwargs)
    try:
        return pure.call(engine, _on_state, [], args, kwargs, rng)[0]
    except BridgeError as error:
        if "has no key" not in str(error):
            raise
    if traced:
        warnings.warn(
            "the model draws random numbers inside a JAX transformation, so a jitted function "
            "repeats the same ones on every call. Pass rng=key, with a new key each time",
            BridgeWarning,
            stacklevel=4,
        )
    return pure.call(engine, _on_state, [], args, kwargs, key_from_seed(draw_seed()))[0]


class JittableModule(module.JittableModule):
    """`torchax.interop.JittableModule`: `params` and `buffers` hold the module's torchax tensors.

    It takes the options of `torch_bridge.JittableModule`.
    """

    _state: dict[str, Mapping[str, Any]]
    _followed: list[_Place]
    _numbers: dict[Any, Any]

    def _wrap(self, model: nn.Module, options: Options) -> None:
        super()._wrap(model, options)
        followed = _entries(self._model, options.dedup_parameters)
        state = {
            kind: {p.name: p.tensor for p in followed if p.kind == kind}
            for kind in (PARAMS, BUFFERS)
        }
        vars(self).update(_state=state, _followed=followed, _numbers={})

    def _compiled(self, name: str) -> Callable[..., Any]:
        call = functools.partial(self.jittable_call, name)
        vars(call).update(vars(super()._compiled(name)))
        return call

    def _current(self, kind: str) -> Any:
        """The entries, after any tensor that the module has replaced has taken its place."""
        for at, place in enumerate(self._followed):
            tensor = place.holder.get(place.key)
            if tensor is not place.tensor and tensor is not None:
                self._state[place.kind] = {**self._state[place.kind], place.name: tensor}
                self._followed[at] = place._replace(tensor=tensor)
        return self._state[kind]

    @property
    def params(self) -> dict[str, Any]:
        """The parameters that require gradients, by name. Assign to change them."""
        return self._current(PARAMS)

    @property
    def buffers(self) -> dict[str, Any]:  # type: ignore[override]
        """Every other tensor of the module, by name. A call updates those that it changes."""
        return self._current(BUFFERS)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (PARAMS, BUFFERS):
            self._state[name] = value
        else:
            super().__setattr__(name, value)

    def _argument(self, method: str, place: int | str, value: Any) -> Any:
        """A number is a constant until it changes. Then it is an array, as in torchax."""
        options = self._engine.options
        static = options.jit_argument("static_argnums") + options.jit_argument("static_argnames")
        if type(value) not in (int, float) or place in static:
            return value
        if self._numbers.setdefault((method, place), value) == value:
            return value
        self._numbers[method, place] = None
        return np.asarray(value, jax.dtypes.canonicalize_dtype(type(value)))

    def jittable_call(self, method_name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the model through its compiled program, on `params` and `buffers`."""
        self._engine.function(method_name)
        state = {**self.params, **self._state[BUFFERS]}
        for name, _, _, tensor in self._followed:
            if state.get(name) is tensor and not _is_torchax(tensor):
                del state[name]  # The engine follows the module's ordinary tensors itself.
        if state:
            args = tuple(self._argument(method_name, *pair) for pair in enumerate(args, 2))
            kwargs = {name: self._argument(method_name, name, kwargs[name]) for name in kwargs}
        return call(self._engine, method_name, args, kwargs, state)

    def functional_call(
        self, method_or_name: Method, params: Any, buffers: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call a method, or `function(model, ...)`, on the given state. It composes with JAX."""
        self._engine.function(method_or_name)
        return call(self._engine, method_or_name, args, kwargs, {**params, **buffers})


def extract_jax(
    mod: nn.Module, env: Any = None, *, dedup_parameters: bool = True
) -> tuple[dict[str, jax.Array], Callable[..., Any]]:
    """The module's tensors as JAX arrays, and a pure `function(states, args, kwargs=None)`.

    `env` is there for torchax's signature. Nothing here needs an environment, or torchax.
    """
    wrapped = JittableModule(mod, dedup_parameters=dedup_parameters)
    with _suspended():
        states = {
            name: jnp.asarray(_as_array(tensor), jax_dtype(tensor.dtype))
            for name, tensor in {**wrapped.buffers, **wrapped.params}.items()
        }

    def function(states: Mapping[str, Any], args: Any, kwargs: Any = None) -> Any:
        return wrapped.functional_call("forward", states, {}, *args, **(kwargs or {}))

    return states, function
