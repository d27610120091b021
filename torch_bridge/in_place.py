"""`jit`: compiles a module in place, for libraries that call, inspect, copy and save it themselves.

The module gets a few entries in its `__dict__`, which hand its calls to a wrapper. Inside that
wrapper's own work they call the module as it was.
"""

import copy
import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from torch_bridge.capture.trace import is_capturing
from torch_bridge.compat import torch_private
from torch_bridge.compat.torch_private import CALL, COMPILED_CALL
from torch_bridge.drivers.calling.resident import follow_in_place
from torch_bridge.drivers.generation.entry import BATCHING, batching
from torch_bridge.errors import BridgeError
from torch_bridge.module import JittableModule, picklable, wrapped
from torch_bridge.options import Options, require_known_names

M = TypeVar("M", bound=nn.Module)
_HANDLE = "_torch_bridge"
_OURS = "_is_torch_bridges"  # Marks the functions behind the entries.


def jit(model: M, /, **options: Any) -> M:
    """Compile a module in place, and return it. The options are those of `JittableModule`.

    Its class, attributes, state and hooks stay its own. Its calls, `forward` and `generate` run on
    JAX from now on, and so does a submodule that other code calls.
    """
    require_known_names("jit", JittableModule.__init__, options)
    if isinstance(model, JittableModule):
        raise BridgeError("this is a JittableModule, and compiled already. Pass jit the original")
    if not isinstance(model, nn.Module):
        raise BridgeError(
            f"jit takes a torch.nn.Module, not {type(model).__name__}. Of a pipeline or a "
            "trainer, pass each network, as in jit(pipe.unet)"
        )
    if not options and handle_of(model) is not None:
        return model
    wrapper = JittableModule(model, **options)  # It checks them before anything changes.
    unjit(model)
    _install(model, wrapper._core.options, dict(model.named_modules())).use(wrapper)
    return model


def unjit(model: M, /) -> M:
    """Undo `jit`, and return the module, with current values in plain tensors."""
    if (handle := handle_of(model)) is not None:
        handle.remove()
    return model


def wrapper_of(model: nn.Module, /) -> JittableModule:
    """The `JittableModule` that runs a module from `jit`: for `stats`, `export` and the rest."""
    if isinstance(model, JittableModule):
        return model
    if (handle := handle_of(model)) is None:
        raise BridgeError(
            f"this {type(model).__name__} is not compiled in place. Call torch_bridge.jit on it"
        )
    return handle.wrapper


def handle_of(model: Any) -> "Handle | None":
    """None also for a shallow copy or a stand-in, which has another module's entries."""
    handle = getattr(model, "__dict__", {}).get(_HANDLE)
    return handle if handle is not None and handle.model is model else None


class Handle:
    """What a module that is compiled in place keeps."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self.model, self._options = model, options
        self._wrapper: JittableModule | None = None
        self._making = threading.Lock()
        self._parts: weakref.WeakSet[_Part] = weakref.WeakSet()
        self._traces = 0
        self.running: list[None] = []  # One entry for each call whose Python code runs now.

    @property
    def wrapper(self) -> JittableModule:
        """Made on first use, since a copy gets its handle before it has its members."""
        if self._wrapper is None:
            with self._making:
                if self._wrapper is None:
                    self.use(wrapped(self.model, self._options))
        assert self._wrapper is not None
        return self._wrapper

    def use(self, wrapper: JittableModule) -> None:
        """Take a wrapper of the model."""
        follow_in_place(wrapper._core)
        self._wrapper = wrapper

    @property
    def forward(self) -> Callable[..., Any]:
        """The class's forward, without hooks and whatever has replaced it."""
        return types.MethodType(type(self.model).forward, self.model)

    @property
    def is_inside(self) -> bool:
        """Whether this thread runs the model's code for a capture, a break or an eager call."""
        wrapper = self._wrapper
        return is_capturing() or (wrapper is not None and wrapper._core.lock.is_held)

    def call(self, method: str, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The result of `plain`, which is what `method` names."""
        if self.is_inside:
            self.running.append(None)
            try:
                return plain(*args, **kwargs)
            finally:
                self.running.pop()
        wrapper = self.wrapper
        result = wrapper.jittable_call(method, *args, **kwargs)
        if wrapper.stats.traces != self._traces:  # It may have new submodules.
            self._traces = wrapper.stats.traces
            self.cover(dict(self.model.named_modules()))
        return result

    def cover(self, modules: dict[str, nn.Module]) -> None:
        """Compile the calls of these submodules, unless something else does."""
        for path, module in modules.items():
            known = vars(module).get(COMPILED_CALL)
            is_free = known is None or (type(known) is _Part and known.handle() is None)
            if module is not self.model and is_free:
                part = vars(module)[COMPILED_CALL] = _Part(self, module, path)
                self._parts.add(part)

    def remove(self) -> None:
        """Leave the model as it was before."""
        if self._wrapper is not None:
            self._wrapper.write_back()
        for part in list(self._parts):
            if (module := part.module()) is not None and vars(module).get(COMPILED_CALL) is part:
                del vars(module)[COMPILED_CALL]
        for name in (*_entries_in(vars(self.model)), _HANDLE):
            del vars(self.model)[name]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Handle":
        model, modules = copy.deepcopy((self.model, dict(self.model.named_modules())), memo)
        return _install(model, self._options, modules)

    def __reduce__(self) -> Any:
        modules = dict(self.model.named_modules())
        return _install, (self.model, picklable(self._options), modules)


class _Part:
    """The call of a submodule, which is a program of its own when no compiled call is around it."""

    def __init__(self, handle: Handle, module: nn.Module, path: str) -> None:
        self.handle, self.module, self._path = weakref.ref(handle), weakref.ref(module), path

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        plain = getattr(module, CALL)
        if _is_torch_tracing() or (handle := self.handle()) is None:
            return plain(*args, **kwargs)
        # A thread that the model's code has started would wait for the call that waits for it.
        if handle.running or not (handle.is_inside or self._stands_alone(handle.model)):
            return plain(*args, **kwargs)
        return handle.call(f"{self._path}.{CALL}", plain, args, kwargs)

    def _stands_alone(self, model: nn.Module) -> bool:
        """A checkpoint has to run the same way twice, and its first run may have been eager."""
        in_backward = torch_private.backward_task() >= 0
        if in_backward or _is_in_a_checkpoint():
            return False
        module = self.module()
        try:
            if model.get_submodule(self._path) is module:
                return True
        except AttributeError:
            pass
        self._path = next((path for path, m in model.named_modules() if m is module), "")
        return bool(self._path)

    def __reduce__(self) -> Any:
        return type(None), ()  # A copy of the whole model makes its own.


def _is_in_a_checkpoint() -> bool:
    is_reentrant = torch_private.is_in_function()
    return is_reentrant or torch_private.saving_hooks(True) is not None


def _is_torch_tracing() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    plain = getattr(self, CALL)
    if _is_torch_tracing() or (handle := handle_of(self)) is None:
        return plain(*args, **kwargs)
    # A class's own `__call__` has led here, and must not run again.
    method = "forward" if type(self).__call__ is nn.Module.__call__ else CALL
    return handle.call(method, plain, args, kwargs)


def _forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if _is_torch_tracing() or (handle := handle_of(self)) is None:
        return _of_class(self, "forward")(self, *args, **kwargs)
    return handle.call(f"{_HANDLE}.forward", handle.forward, args, kwargs)


def _generate(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if _is_torch_tracing() or (handle := handle_of(self)) is None or handle.is_inside:
        return _of_class(self, "generate")(self, *args, **kwargs)
    return handle.wrapper.generate(*args, **kwargs)


def _batching(name: str) -> Callable[..., Any]:
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return batching(wrapper_of(self)._core, name)(*args, **kwargs)

    return method


def _of_class(model: nn.Module, name: str) -> Any:
    return getattr(model.__class__, name)  # A stand-in tells its module's.


def _state(self: nn.Module) -> Any:
    """What copies and pickles take. The handle in it gives a deep one its own entries."""
    state = type(self).__getstate__(self)
    if not isinstance(state, dict):
        return state
    ours = _entries_in(state)
    return {name: value for name, value in state.items() if name not in ours}


def _refuse_script(self: nn.Module) -> None:
    raise BridgeError("torch.jit.script cannot take a compiled module. Call torch_bridge.unjit")


def _entries_in(members: dict[str, Any]) -> list[str]:
    """The names of ours that nobody has replaced. `functools.wraps` copies the mark."""
    functions = {n: x.__func__ for n, x in members.items() if type(x) is types.MethodType}
    return [name for name, f in functions.items() if getattr(f, _OURS, None) is f]


def _entry(model: nn.Module, body: Any, like: Any = None) -> types.MethodType:
    """A bound method, with the signature of `like`, which libraries read."""
    function: Any = types.FunctionType(body.__code__, body.__globals__, closure=body.__closure__)
    if like is not None:
        functools.update_wrapper(function, like)
    setattr(function, _OURS, function)
    return types.MethodType(function, model)


def _has_transformers_generate(modules: dict[str, nn.Module]) -> bool:
    """Any other `generate` gets its compiled calls as every method does."""
    generation = sys.modules.get("transformers.generation.utils")
    kind = getattr(generation, "GenerationMixin", ())
    return any(issubclass(type(module), kind) for module in modules.values())


def _install(model: nn.Module, options: Options, modules: dict[str, nn.Module]) -> Handle:
    """Pickles name this function."""
    members, handle = vars(model), Handle(model, options)
    members.update({_HANDLE: handle, COMPILED_CALL: _entry(model, _call)})
    members["__getstate__"] = _entry(model, _state)
    members["__prepare_scriptable__"] = _entry(model, _refuse_script)
    bodies = {"forward": _forward}
    if _has_transformers_generate(modules):
        bodies["generate"] = _generate
        # An adapter's model passes on what it lacks.
        passes_on = type(model).__getattr__ is not nn.Module.__getattr__
        for name in BATCHING:
            if hasattr(type(model), name):
                bodies[name] = _batching(name)
            elif passes_on:
                members[name] = _entry(model, _batching(name))
    for name, body in bodies.items():
        own = next((vars(kind)[name] for kind in type(model).__mro__ if name in vars(kind)), None)
        if name not in members and type(own) is types.FunctionType:
            members[name] = _entry(model, body, own)
    handle.cover(modules)
    return handle
