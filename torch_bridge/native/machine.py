"""Compiles the kernels for this processor with llvmlite, and makes them known to XLA."""

import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import llvmlite.binding as llvm

from torch_bridge.errors import BridgeError
from torch_bridge.native.code import (
    blocks,
    depthwise,
    dots,
    frames,
    loops,
    rows,
    tail,
    threads,
    tiles,
)
from torch_bridge.native.code.functions import Module
from torch_bridge.native.code.values import POINTER

_HEADS = {module.__name__.rpartition(".")[2]: module for module in (depthwise, dots, rows, tiles)}
_OLDEST_LLVM = (20,)
_lock = threading.Lock()


@functools.cache
def lanes() -> int:
    """The floats in a vector, or 0 if the kernels do not suit this processor."""
    if llvm.llvm_version_info < _OLDEST_LLVM:  # Another package may have installed that one.
        return 0
    has = llvm.get_host_cpu_features()
    if not (has.get("avx2") and has.get("fma")):
        return 0
    return 16 if all(has.get(f"avx512{name}") for name in ("f", "vl", "bw", "dq")) else 8


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Linker:
    """The kernels of one width of vectors. Their code stays for as long as the process."""

    def __init__(self, width: int) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._lanes = width
        self._machine = llvm.Target.from_default_triple().create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
        )
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine)
        # It is never freed: a helper may still be in its code when Python shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._engine))
        self._known: set[str] = set()
        self._add(frames.define_entry, threads.define, blocks.define)

    def _add(self, *definitions: Callable[[Module], None]) -> None:
        module = Module(self._lanes)
        for define in definitions:
            define(module)
        parsed = llvm.parse_assembly(module.text())
        parsed.triple, parsed.data_layout = self._machine.triple, str(self._machine.target_data)
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        passes = llvm.create_pass_builder(self._machine, tuning)
        passes.getModulePassManager().run(parsed, passes)
        self._engine.add_module(parsed)
        self._engine.finalize_object()
        self._engine.remove_module(parsed)  # The IR goes, and the code stays.

    def _name(self, kind: str, description: Any) -> str:
        digest = hashlib.sha256(repr(description).encode()).hexdigest()[:16]
        return f"torch_bridge_{kind}_{self._lanes}_{digest}"

    def _register(self, name: str, define: Callable[[Module], None], run: str, finish: str) -> str:
        def entry(module: Module) -> None:
            with module.function(name, POINTER, result=POINTER) as f:
                f.call("enter", f.arguments[0], *map(f.address_of, (run, finish)))

        if name not in self._known:
            self._add(define, entry)
            handler = ctypes.CFUNCTYPE(None)(self._engine.get_function_address(name))
            try:
                jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
            except jax.errors.JaxRuntimeError as error:
                raise BridgeError(
                    f'JAX {jax.__version__} refused a CPU kernel. kernels="xla" uses none.\n{error}'
                ) from error
            self._known.add(name)
        return name

    def target(self, head: str, expression: tail.Expression) -> str:
        if head not in self._known:
            self._add(_HEADS[head].define)
            self._known.add(head)
        name = self._name(head, expression)
        define = functools.partial(tail.define, name=f"{name}_finish", expression=expression)
        return self._register(name, define, head, f"{name}_finish")

    def loop_target(self, kernels: Sequence[tuple[str, tail.Expression]]) -> str:
        parts = [(head, f"{self.target(head, expression)}_finish") for head, expression in kernels]
        name = self._name("loop", parts)
        define = functools.partial(loops.define, name=f"{name}_steps", kernels=parts)
        return self._register(name, define, f"{name}_steps", parts[-1][1])


_linker = functools.cache(_Linker)


def target(head: str, expression: tail.Expression) -> str:
    """The name of the custom call for a head and a tail."""
    with _lock:
        return _linker(lanes()).target(head, expression)


def loop_target(kernels: Sequence[tuple[str, tail.Expression]]) -> str:
    """The same for a loop over some such pairs."""
    with _lock:
        return _linker(lanes()).loop_target(kernels)
