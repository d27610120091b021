"""Reads the plans for tensor and expert parallelism that transformers' models carry."""

import re
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from torch_bridge.signature.subclasses import taken_apart
from torch_bridge.state.parts import axis_in_part

# What PEFT puts between a layer and its own weights.
_WRAPPING = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_ADAPTER = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)\.[^.]+(\.weight|\.bias)?")
_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size")


def planned_axes(model: nn.Module, shards: int) -> dict[str, int | None]:
    """By each name of a parameter, the axis that a plan splits, or None if it stays whole.

    Those that no plan names, or that do not divide into `shards`, are left out.
    """
    found: dict[int, int | None] = {}
    for owner in model.modules():
        if plan := _plan_of(owner):
            for name, tensor in owner.named_parameters(remove_duplicate=False):
                if not nn.parameter.is_lazy(tensor):
                    for axis in _axis(owner, plan, name, tensor, shards):
                        found.setdefault(id(tensor), axis)
    axes: dict[str, int | None] = {}
    for name, tensor in model.named_parameters(remove_duplicate=False):
        for key, part in taken_apart([(name, tensor)]) if id(tensor) in found else ():
            axis = found[id(tensor)]
            axes[key] = None if axis is None else axis_in_part(axis, tensor.shape, part.shape)
    return axes


def _plan_of(module: nn.Module) -> dict[str, str]:
    """Only its own: a wrapper may pass on the plan of a model that has other names inside it."""
    plan: dict[str, str] = {}
    for name in ("tp_plan", "ep_plan"):
        if hasattr(type(module), name) or name in vars(module):
            given = getattr(module, name, None)
            plan |= given if isinstance(given, Mapping) else {}
    return plan


def _style(plan: Mapping[str, str], name: str) -> str:
    return str(plan.get(name) or plan.get(re.sub(r"(?<![^.])\d+(?![^.])", "*", name), ""))


def _axis(
    owner: nn.Module, plan: Mapping[str, str], name: str, tensor: torch.Tensor, shards: int
) -> Iterator[int | None]:
    """The plan's word on one parameter, if it has one."""
    plain = _WRAPPING.sub("", name)
    adapter = _ADAPTER.fullmatch(plain)
    layer, _, leaf = plain.rpartition(".")
    layer = adapter[1] if adapter else layer
    style = _style(plan, plain) or _style(plan, layer)
    if style == "grouped_gemm" and tensor.ndim and len(tensor) % shards == 0:
        yield 0
    side = re.search("colwise|rowwise", style)
    if side is None or not (adapter or leaf in ("weight", "bias")) or tensor.ndim not in (1, 2):
        return
    # The axes of the layer's outputs and of its inputs, as far as this tensor has them.
    axes: tuple[int | None, int | None] = 0, 1
    if adapter or tensor.ndim == 1:
        axes = (None, 1) if adapter and adapter[2] == "A" else (0, None)
    elif _is_transposed(owner.get_submodule(name.rpartition(".")[0])):
        axes = 1, 0
    axis = axes[side[0] == "rowwise"]
    parent = owner.get_submodule(_parent_of(name, layer))
    if axis is None or _parts(parent, tensor.shape[axis]) % shards == 0:
        yield axis


def _parent_of(name: str, layer: str) -> str:
    """The path in `name` of the module that holds `layer`, which is spelt without wrapping."""
    parts = name.split(".")
    paths = (".".join(parts[:count]) for count in reversed(range(len(parts))))
    wanted = layer.rpartition(".")[0]
    return next(path for path in paths if _WRAPPING.sub("", f"{path}.")[:-1] == wanted)


def _is_transposed(layer: nn.Module) -> bool:
    """Whether its weight is [in, out], as in GPT-2's Conv1D."""
    return isinstance(layer, nn.Embedding) or hasattr(layer, "nf")


def _parts(parent: nn.Module, size: int) -> int:
    """Into how many pieces an axis may be cut. In attention, each is a head."""
    for name in (*_HEAD_WIDTHS, "num_heads"):
        number = getattr(parent, name, None)
        if type(number) is int and number and size % number == 0:
            return size // number if name in _HEAD_WIDTHS else number
    return size
