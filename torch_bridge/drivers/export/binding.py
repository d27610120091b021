"""Checks the arguments of a call against a manifest, and finds the program for their sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from torch_bridge.drivers.export.structure import arrays_in, take_apart
from torch_bridge.errors import BridgeError
from torch_bridge.ir.expressions import holds, linear, show


def bind(manifest: dict[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arrays of a call, in the order and the dtypes of the manifest's inputs."""
    arguments = {argument["name"]: argument for argument in manifest["arguments"]}
    at = {argument["position"]: name for name, argument in arguments.items()}
    takes = f"The export takes ({', '.join(arguments)})"
    given = {}
    for position, value in enumerate(args):
        if position not in at:
            raise BridgeError(f"there is no argument at position {position}. {takes}")
        given[at[position]] = value
    for name, value in kwargs.items():
        if name not in arguments or name in given:
            fault = "was given twice" if name in given else "was not among the example's"
            raise BridgeError(f"the argument {name!r} {fault}. {takes}")
        given[name] = value
    found: dict[int, Any] = {}
    for name, argument in arguments.items():
        if name in given:
            take_apart(argument["value"], given[name], name, found)
        elif any(arrays_in(argument["value"], name)):
            raise BridgeError(f"the argument {name!r} is missing. {takes}")
    return [_as_input(found[number], spec) for number, spec in enumerate(manifest["inputs"])]


def _as_input(value: Any, spec: dict[str, Any]) -> Any:
    """An array of the input's dtype. The widths that JAX's 32-bit mode confuses are converted."""
    array, name, wanted = value, spec["name"], jnp.dtype(spec["dtype"])
    if not isinstance(value, jax.Array):
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError):
            array = np.asarray(None)
        if array.dtype.kind in "OSU":
            raise BridgeError(f"{name} has to be a JAX or NumPy array, not {type(value).__name__}")
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype == wanted:
        return array
    if array.dtype.kind in "iu" and wanted.kind in "iu":
        converted = array.astype(wanted)
        if np.can_cast(array.dtype, wanted):
            return converted
        if not isinstance(array, jax.core.Tracer) and np.array_equal(converted, array):
            return converted
        raise BridgeError(f"{name} has to be {wanted}, which may not hold its {array.dtype} values")
    if {array.dtype.name, wanted.name} in ({"float32", "float64"}, {"complex64", "complex128"}):
        return array.astype(wanted)
    raise BridgeError(f"{name} has the dtype {array.dtype}, but the export takes {wanted}")


def sizes_of(manifest: dict[str, Any], arrays: Sequence[Any]) -> dict[str, int]:
    """The value of each dynamic size."""
    sizes: dict[str, int] = {}
    origins: dict[str, str] = {}

    def refusal(spec: dict[str, Any], array: Any, detail: str) -> BridgeError:
        return BridgeError(
            f"{spec['name']} has the shape {array.shape}, but the export takes "
            f"({', '.join(map(show, spec['shape']))}){detail}"
        )

    for spec, array in zip(manifest["inputs"], arrays):
        if array.ndim != len(spec["shape"]):
            raise refusal(spec, array, "")
        for axis, (size, wanted) in enumerate(zip(array.shape, spec["shape"])):
            if isinstance(wanted, int):
                if size != wanted:
                    raise refusal(spec, array, f". To vary axis {axis}, export with dynamic_shapes")
                continue
            name, factor, offset = linear(wanted)
            value, rest = divmod(size - offset, factor)
            low, high = (manifest["dimensions"][name][end] for end in ("min", "max"))
            if rest or value < low or (high is not None and value > high):
                bounds = f"{name} >= {low}" if high is None else f"{low} <= {name} <= {high}"
                raise refusal(spec, array, f", with {bounds}")
            origin = origins.setdefault(name, spec["name"])
            if sizes.setdefault(name, value) != value:
                raise refusal(spec, array, f", and {name} is {sizes[name]} in {origin}")
    return sizes


def choose_program(manifest: dict[str, Any], sizes: Mapping[str, int]) -> int:
    """The number of the first program whose guards hold."""
    broken = [
        [guard for guard in program["guards"] if not holds(guard, sizes)]
        for program in manifest["programs"]
    ]
    if [] in broken:
        return broken.index([])
    shown = ", ".join(f"{name}={size}" for name, size in sizes.items())
    nearest = min(broken, key=len)
    message = (
        f"the export has no program for inputs whose shapes have {shown}. "
        f"The nearest needs {' and '.join(map(show, nearest))}. "
    )
    for gap in manifest["gaps"]:
        if all(holds(guard, sizes) for guard in gap["guards"]):
            raise BridgeError(message + f"At such sizes the export met: {gap['reason']}")
    raise BridgeError(message + "Export again with an example of these sizes")
