"""Calls with the state as arguments. torchax shares arrays freely, so none is ours to donate."""

import sys
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import nn

from torch_bridge.capture.trace import draw_seed
from torch_bridge.compat import torch_private
from torch_bridge.drivers.calling.calls import make_call
from torch_bridge.drivers.functional import pure
from torch_bridge.drivers.torchax.tensors import (
    JaxMeansHere,
    as_array,
    is_torchax,
    narrowed,
    overwrite,
    suspended,
)
from torch_bridge.errors import BridgeError, BridgeWarning
from torch_bridge.ops.lowering import key_from_seed
from torch_bridge.signature.template import Builder, Flattener
from torch_bridge.stages.call import Method, resolve
from torch_bridge.stages.core import Core
from torch_bridge.state.store import BUFFERS, PARAMS
from torch_bridge.xla.mode import is_outside_jax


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
    tables = torch_private.parameters_of, torch_private.buffers_of, vars
    return [
        _Place(f"{path}.{key}" if path else key, table(owner), key, tensor)
        for path, owner in model.named_modules(remove_duplicate=False)
        for table in tables
        for key, tensor in table(owner).items()
        if isinstance(tensor, torch.Tensor)
    ]


def is_moved(model: nn.Module) -> bool:
    """Whether this is a module that has been moved with `.to("jax")`."""
    return "torchax" in sys.modules and any(is_torchax(place.tensor) for place in _places(model))


def _on_state(model: nn.Module, /, *args: Any, _call: Any, **kwargs: Any) -> Any:
    """What is captured: a method, while the tensors in `state` stand in the module."""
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
            elif is_torchax(place.tensor):
                raise BridgeError(f"params and buffers have no entry for {place.name!r}")
        with JaxMeansHere():
            result = resolve(model, method)(*args, **kwargs)
        for name, holder, key, _ in places:
            if name in state and holder.get(key) is not state[name]:
                new = holder.get(key)
                if new is not widened.get(name) or torch_private.version(new):
                    state[name] = holder[key]
        return result
    finally:
        for place in places:
            place.holder[place.key] = place.tensor


def call_among_torchax(
    core: Core, method: Method, args: Any, kwargs: Any, state: Any = None, keep: bool = True
) -> Any:
    """A call among torchax's tensors. Those in `state` get their new values if `keep`."""
    flat, state = Flattener(), dict(state or {})
    template = flat.describe((args, kwargs, state))
    env = next((tensor._env for tensor in flat.tensors if is_torchax(tensor)), None)
    with suspended():
        if env is None and all(isinstance(tensor, torch.Tensor) for tensor in flat.tensors):
            if state:
                method, kwargs = _on_state, {**kwargs, "_call": (method, state, False)}
            return make_call(core, method, args, kwargs)
        inputs = list(map(as_array, flat.tensors))
        args, kwargs, arrays = Builder(inputs, flat.code).build(template)
        sent = dict(arrays)
        kwargs["_call"] = method, arrays, not jax.enable_x64.value
        result = _run(core, args, kwargs, inputs)
        for name, array in arrays.items() if keep else ():
            escapes = _is_traced(array) and not _is_traced(sent[name])
            if array is not sent[name] and is_torchax(state[name]) and not escapes:
                overwrite(state[name], narrowed(array))
        flat = Flattener(arrays=jax.Array)
        template = flat.describe(result)
        results = list(map(narrowed, flat.tensors))
        if env is not None:
            results = env.j2t_iso(results)
        return Builder(results, flat.code, originals=flat.objects).build(template)


def _is_traced(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer)


def _run(core: Core, args: Any, kwargs: dict[str, Any], inputs: list[Any]) -> Any:
    """Through a program of ours, unless JAX is tracing or the caller has sharded the arrays."""
    rng = pure.as_key(kwargs.get("rng"))
    traced = any(map(_is_traced, inputs)) or not is_outside_jax()
    if rng is not None:
        del kwargs["rng"]
    elif not traced and all(len(x.devices()) == 1 for x in inputs if isinstance(x, jax.Array)):
        return make_call(core, _on_state, args, kwargs)
    try:
        return pure.make_pure_call(core, _on_state, [], args, kwargs, rng)[0]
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
    return pure.make_pure_call(core, _on_state, [], args, kwargs, key_from_seed(draw_seed()))[0]


class Entries:
    """`params` and `buffers` as torchax has them: the module's own tensors."""

    def __init__(self, core: Core) -> None:
        places, every = _places(core.model), not core.options.dedup_parameters
        first = {id(place.tensor): place for place in reversed(places)}
        self._followed = [
            p for p in places if every or p.kind == BUFFERS or first[id(p.tensor)] is p
        ]
        self._numbers: dict[Any, Any] = {}
        self.state: dict[str, Mapping[str, Any]] = {
            kind: {p.name: p.tensor for p in self._followed if p.kind == kind}
            for kind in (PARAMS, BUFFERS)
        }

    def current(self, kind: str) -> Any:
        """The entries, after any tensor that the module has replaced has taken its place."""
        for at, place in enumerate(self._followed):
            tensor = place.holder.get(place.key)
            if tensor is not place.tensor and tensor is not None:
                self.state[place.kind] = {**self.state[place.kind], place.name: tensor}
                self._followed[at] = place._replace(tensor=tensor)
        return self.state[kind]

    def __call__(self, core: Core, method: str, args: Any, kwargs: Any) -> Any:
        """Call a method of the model on the entries."""
        resolve(core.model, method)
        options = core.options
        static = options.jit_argument("static_argnums") + options.jit_argument("static_argnames")

        def argument(place: int | str, value: Any) -> Any:
            """A number is a constant until it changes. Then it is an array, as in torchax."""
            if type(value) not in (int, float) or place in static:
                return value
            if self._numbers.setdefault((method, place), value) == value:
                return value
            self._numbers[method, place] = None
            return np.asarray(value, jax.dtypes.canonicalize_dtype(type(value)))

        state = {**self.current(PARAMS), **self.state[BUFFERS]}
        for name, _, _, tensor in self._followed:
            if state.get(name) is tensor and not is_torchax(tensor):
                del state[name]  # The core follows the module's ordinary tensors itself.
        if state:
            args = tuple(argument(*pair) for pair in enumerate(args, 2))
            kwargs = {name: argument(name, value) for name, value in kwargs.items()}
        return call_among_torchax(core, method, args, kwargs, state)
