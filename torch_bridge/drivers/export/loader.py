"""Runs an export. Nothing here imports torch."""

import os
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from torch_bridge.compat import jax_private
from torch_bridge.drivers.export import binding
from torch_bridge.drivers.export.reader import MALFORMED, naming_versions, read_export
from torch_bridge.drivers.export.structure import build
from torch_bridge.errors import BridgeError, BridgeIndexError
from torch_bridge.files.paths import as_path
from torch_bridge.options import with_checked_names
from torch_bridge.targets import target_of
from torch_bridge.xla.devices import find_device
from torch_bridge.xla.executable import Executable, Kept, Lowered
from torch_bridge.xla.memory import Memory
from torch_bridge.xla.mode import program_mode
from torch_bridge.xla.runner import Runner, private_copies
from torch_bridge.xla.stats import Stats, log
from torch_bridge.xla.status import Condition, raise_failure
from torch_bridge.xla.turns import StateLock, refuse_if_forked

KEY = "rng"
_MOST_EXECUTABLES = 256


@with_checked_names("load")
def load(
    path: str | os.PathLike[str],
    *,
    device: Any = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> "LoadedModule":
    """Load what `JittableModule.export` wrote, as a callable over JAX or NumPy arrays.

    Args:
        path: The export's folder.
        device: A JAX device, or a name such as "cpu" or "cuda:1". Defaults to JAX's default.
        cache_dir: A folder for compiled programs. Defaults to $TORCH_BRIDGE_CACHE_DIR.
    """
    refuse_if_forked()
    folder, device = as_path(path), find_device(device)
    cache_dir = cache_dir if cache_dir in (None, "") else as_path(cache_dir, "cache_dir")
    try:
        with program_mode():
            manifest, programs, state = read_export(folder, device)
        return LoadedModule(manifest, programs, state, device, cache_dir)
    except OSError as error:
        raise BridgeError(f"the export at {folder} cannot be read: {error}") from error
    except MALFORMED as error:
        raise BridgeError(
            f"the manifest of the export at {folder} is damaged: {error!r}"
        ) from error


class LoadedModule:
    """An export with its state. Call it as the model was called; a random one takes `rng=key` too.

    It compiles once for each set of shapes, which `stats` counts.
    """

    def __init__(
        self,
        manifest: dict[str, Any],
        programs: Sequence[jax.export.Exported],
        state: dict[str, jax.Array],
        device: Any,
        cache_dir: Any,
    ) -> None:
        self.stats = Stats()
        self._manifest, self._programs, self._state = manifest, programs, state
        self._sharding = jax.sharding.make_single_device_sharding(device)
        self._cache_dir, self._options = cache_dir, target_of(device).xla_options
        self._key_is_an_argument = any(a["name"] == KEY for a in manifest["arguments"])
        self._executables: dict[Any, Kept] = {}
        self._runner = Runner(Memory([device], target_of(device).torch_device == "cpu"))
        self._lock = StateLock()
        self._changes_state = any(program["writes"] for program in manifest["programs"])

    @property
    def params(self) -> dict[str, jax.Array]:
        """The parameters under the module's names, a tied one under its first."""
        return self._of_kind("param")

    @property
    def buffers(self) -> dict[str, jax.Array]:
        """The present buffers. One that a call changes is donated, and so deleted, by it."""
        return self._of_kind("buffer")

    def _of_kind(self, kind: str) -> dict[str, jax.Array]:
        kinds = self._manifest["state"]
        with self._lock:
            return {name: array for name, array in self._state.items() if kinds[name] == kind}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        refuse_if_forked()
        before = jax_private.x64_of_thread()
        try:
            with self._lock if self._changes_state else self._lock.bare:
                return self._call(args, kwargs)
        finally:  # A handler that raised inside JAX's context manager could leave x64 on.
            jax_private.set_x64_of_thread(before)

    def _call(self, args: Any, kwargs: Any) -> Any:
        manifest = self._manifest
        key = None if self._key_is_an_argument else kwargs.pop(KEY, None)
        wide = jax.enable_x64.value
        with jax.enable_x64():
            inputs = binding.bind(manifest, args, kwargs)
            sizes = binding.sizes_of(manifest, inputs)
            number = binding.choose_program(manifest, sizes)
            program = manifest["programs"][number]
            if program["random"]:
                inputs.append(_seed(key))
            if any(isinstance(array, jax.core.Tracer) for array in inputs):
                outputs = self._trace(number, inputs, wide)
            else:
                with program_mode():
                    outputs = self._run(number, inputs, sizes)
        return build(program["result"], outputs, sizes)

    def _names(self, program: dict[str, Any]) -> list[str]:
        names = list(self._state)
        return [names[number] for number in (*program["writes"], *program["reads"])]

    def _run(self, number: int, inputs: list[Any], sizes: dict[str, int]) -> Sequence[Any]:
        program = self._manifest["programs"][number]
        names, written = self._names(program), len(program["writes"])
        ahead = not program["conditions"] and self._runner.may_run_ahead(inputs)
        inputs = [
            jax.device_put(array, self._sharding)
            if isinstance(array, jax.Array) and array.sharding != self._sharding
            else array
            for array in (private_copies(inputs) if ahead else inputs)
        ]

        def adopt(state: list[jax.Array], *_: Any) -> None:
            self._state.update(zip(names, state))

        arrays = [*(self._state[name] for name in names), *inputs]
        donated = set(map(id, arrays[:written]))
        if donated.intersection(map(id, inputs)):
            arrays[len(names) :] = map(jnp.copy, inputs)
        executable = self._executable(number, tuple(sizes.items()), arrays)
        return self._runner.run(executable, arrays, written, adopt, ahead, lambda: True)

    def _executable(self, number: int, sizes: tuple[Any, ...], arrays: list[Any]) -> Executable:
        def make() -> Executable:
            log.info("compiling: the export has no program for the sizes %s", dict(sizes))
            program, sharding = self._manifest["programs"][number], self._sharding
            conditions, written = _conditions(program), len(program["writes"])

            def export(*arrays: Any) -> Any:
                outputs = list(self._programs[number].call(*arrays))
                status = outputs.pop() if conditions else None
                return outputs[:written], outputs[written:], status

            structs = (jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in arrays)
            jitted = jax.jit(export, donate_argnums=range(written), out_shardings=sharding)
            with naming_versions(self._manifest):
                lowered = Lowered(jitted.lower(*structs), conditions, self._options)
                return lowered.compile(self._cache_dir, self.stats)

        kept = self._executables[sizes] = self._executables.pop(sizes, Kept())
        if len(self._executables) > _MOST_EXECUTABLES:
            del self._executables[next(iter(self._executables))]
        return kept.get(make)

    def _trace(self, number: int, inputs: list[Any], wide: bool) -> Sequence[Any]:
        """A call inside the caller's `jax.jit`, whose results have the widths of its mode."""
        program = self._manifest["programs"][number]
        if program["writes"]:
            raise BridgeError(
                "this export changes its state, which it cannot do inside jax.jit or another "
                "transformation. Call it outside: it is compiled already"
            )
        state = (self._state[name] for name in self._names(program))
        call = jax.custom_jvp(jax.custom_batching.sequential_vmap(self._programs[number].call))
        call.defjvp(_refuse_derivative)
        outputs = call(*state, *inputs)
        with jax.enable_x64(wide):
            dtypes = [jax.dtypes.canonicalize_dtype(output.dtype) for output in outputs]
        outputs = [output.astype(dtype) for output, dtype in zip(outputs, dtypes)]
        if program["conditions"]:
            raise_failure(_conditions(program), outputs[-1])
        return outputs


def _refuse_derivative(primals: Any, tangents: Any) -> NoReturn:
    raise BridgeError("an export holds no derivatives. To differentiate the model, use to_jax")


def _seed(key: Any) -> Any:
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    if getattr(key, "dtype", None) != np.uint32 or key.shape not in ((2,), (4,)):
        raise BridgeError(
            f"the exported model draws random numbers, so each call needs one key: pass {KEY}="
            "jax.random.key(seed). For a model without dropout, call eval() before exporting"
        )
    if key.shape == (2,):
        return key
    return jax.random.bits(jax.random.wrap_key_data(key, impl="rbg"), (2,), np.uint32)


def _conditions(program: dict[str, Any]) -> list[Condition]:
    """To an export, which cannot trace again, a guard that fails is an error like any other."""

    def condition(entry: dict[str, str]) -> Condition:
        if entry["kind"] != "guard":
            error = BridgeIndexError if entry["kind"] == "index" else BridgeError
            return Condition(entry["message"], entry["where"], error)
        message = (
            f"the code at {entry['where']} depends on the value of a tensor. The export holds "
            "only the path that its example took, and this call needs another. Use torch.where or "
            "torch.cond there, and export again"
        )
        return Condition(message, "", BridgeError)

    return list(map(condition, program["conditions"]))
