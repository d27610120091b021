"""The layout of `sharding="auto"`: FSDP over the data axes, and layers split over `model`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from torch_bridge.signature.subclasses import taken_apart
from torch_bridge.state.mesh import MeshPlacement
from torch_bridge.state.model_plan import planned_axes

MODEL = "model"
LARGE = 2**20  # From so many elements, a copy on each device along `model` costs too much memory.


class AutoPlacement(MeshPlacement):
    """Follows the model's own plan at once, and for other weights the first graph.

    `planned` and `derived` have, by name, the axis of a weight that `model` splits.
    """

    def __init__(self, mesh: Any, model: torch.nn.Module) -> None:
        super().__init__(mesh, None, model)
        self.shards = self.mesh.shape.get(MODEL, 1)
        self.batch_axes = tuple(axis for axis in self.mesh.axis_names if axis != MODEL)
        self._data = tuple(axis for axis in self.batch_axes if self.mesh.shape[axis] > 1)
        self.planned: Mapping[str, int | None] = {}
        self.derived: Mapping[str, int] = {}
        self._waiting: set[str] = set()
        self.is_settled = self.shards == 1
        if not self.is_settled:
            self.expert_axis, self.planned = MODEL, planned_axes(model, self.shards)
            names = {
                name for name, _ in taken_apart(model.named_parameters(remove_duplicate=False))
            }
            self._waiting = names - self.planned.keys()

    def follow(self, derived: Mapping[str, int]) -> None:
        """Take what a graph shows. It is for the caller to move the arrays."""
        self.derived, self._waiting = derived, set()

    def state_sharding(self, name: str | None, shape: tuple[int, ...]) -> Sharding:
        """The layout of a parameter or a buffer, or of a tensor that has no such name."""
        return NamedSharding(self.mesh, PartitionSpec() if name is None else self.spec(name, shape))

    def spec(self, name: str, shape: tuple[int, ...]) -> PartitionSpec:
        """The same as a spec. The tensor may have another shape than when its axis was chosen."""
        axis = self.planned.get(name, self.derived.get(name))
        if axis is None or axis >= len(shape) or shape[axis] % self.shards or not all(shape):
            everywhere = self.shards > 1 and (name in self._waiting or math.prod(shape) >= LARGE)
            axes = (MODEL, *self._data) if everywhere else self._data
            return self._split_longest_axis(shape, axes)
        left = (*shape[:axis], 0, *shape[axis + 1 :])
        entries = dict(enumerate(self._split_longest_axis(left, self._data))) | {axis: MODEL}
        return PartitionSpec(*map(entries.get, range(max(entries) + 1)))
