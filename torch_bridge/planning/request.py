"""What is to be planned, and how it travels to the child process without the weights' values."""

import dataclasses
import io
import pickle
from typing import Any

import torch

from torch_bridge.errors import BridgeError
from torch_bridge.planning.chips import Machine
from torch_bridge.signature.objects import attributes
from torch_bridge.signature.subclasses import Shell, has_parts, parts_of, with_parts

_SMALL = 2**20  # Bytes. A buffer up to this size keeps its values, which forward may read.


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `plan`, checked."""

    name: str
    model: Any  # A module, the settings of a config.json, or None if `name` is that of a factory.
    machine: Machine
    inputs: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    tokens: int | None = None
    batch: int | None = None
    train: bool = False
    remat: Any = False
    dtype: torch.dtype | None = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # For the wrapper.
    mesh: dict[str, int] | None = None  # The size of each axis. By default all chips are "data".
    offload: bool = False

    def packed(self) -> bytes:
        """For `pickle.loads` in the child, through a pipe."""
        if not isinstance(self.model, torch.nn.Module):
            return pickle.dumps(self)
        import cloudpickle  # It takes the classes of a script or a notebook along.

        class Packer(cloudpickle.Pickler):
            def reducer_override(self, value: Any) -> Any:
                return _without_values(value) or super().reducer_override(value)

        stream = io.BytesIO()
        try:
            Packer(stream).dump(self)
        except Exception as error:
            raise BridgeError(
                f"the model cannot be copied to the process that compiles it ({error}). Build it "
                'in a function, and pass "package.module:function"'
            ) from error
        return stream.getvalue()


def _without_values(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return None
    if torch.nn.parameter.is_lazy(value):
        raise ValueError("a lazy module has no shapes before its first call")
    if has_parts(value):
        parts = {name: _on_meta(name, part) for name, part in parts_of(value).items()}
        shell = Shell.of(value)._replace(device=torch.device("meta"))
        return shell.around, (attributes(value) | parts,)
    is_parameter = isinstance(value, torch.nn.Parameter)
    if not is_parameter and value.is_cpu and value.nbytes <= _SMALL:
        return None
    return _blank, (tuple(value.shape), value.dtype, value.requires_grad, is_parameter)


def _on_meta(name: str, part: torch.Tensor) -> torch.Tensor:
    return with_parts(name, part, lambda _, x: torch.empty_like(x, device="meta"))


def _blank(shape: Any, dtype: torch.dtype, requires_grad: bool, is_parameter: bool) -> Any:
    tensor = torch.empty(shape, dtype=dtype, device="meta", requires_grad=requires_grad)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor
