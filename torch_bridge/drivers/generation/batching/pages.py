"""transformers' paged cache, which keeps the books, over arrays that stay on the devices."""

import copy
import math
import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import NamedSharding, PartitionSpec

from torch_bridge.compat.transformers_batching import PagedCache
from torch_bridge.drivers.generation.batching.forward import Heads, Home
from torch_bridge.drivers.generation.forward import SLIDING
from torch_bridge.ir.dtypes import exact_dtype
from torch_bridge.ops.paged import head_axes
from torch_bridge.stages import Core

_SPARE_SECTORS = 2  # transformers gives the first ones to no request.


class Pages(PagedCache):
    """For each attention its keys and its values, as [pages, tokens of a page, features].

    A sliding window has a ring with room for itself and for the `most` tokens of a step, since a
    step writes before it reads. Such layers share their arrays with the others, as the pool does.
    """

    def __init__(
        self, core: Core, settings: Any, heads: Sequence[Heads], most: int, positions: int | None
    ) -> None:
        page, window = settings.page_size, max(one.window or 0 for one in heads) or None
        outline = types.SimpleNamespace(
            layer_types=[SLIDING if one.window else "full_attention" for one in heads],
            sliding_window=window and -(-(window + most - 1) // page) * page,
            _attn_implementation=None,
        )
        # Its own tensor has no data, and so any size does for a token.
        token = [((1, 1, 1, 64), torch.uint8, None)] * 2
        super().__init__(
            outline, copy.copy(settings), torch.device("meta"),
            dict.fromkeys(range(len(heads)), token), torch.uint8,
        )  # fmt: skip
        self._core, self.allocators = core, list(self.cache_allocators.values())
        self.stored: Any = None
        self._on_host: Any = None
        longest = -(-positions // page) if positions else math.inf
        rings = {SLIDING: (outline.sliding_window or 0) // page}
        self.widths = [
            int(min(longest, rings.get(one.layer_type, one.num_blocks))) for one in self.allocators
        ]
        are_alike = len({one[1:-1] for one in heads}) == 1
        arrays = math.gcd(*(one.pages_per_block for one in self.allocators))
        homes, structs = {}, {}
        for table, allocator in enumerate(self.allocators):
            blocks = (self.num_sectors + _SPARE_SECTORS) * allocator.blocks_per_sector
            stride = allocator.pages_per_block // arrays if are_alike else 1
            for place, number in enumerate(allocator.layer_indices):
                offset, array = divmod(place, arrays) if are_alike else (0, number)
                homes[number] = Home(table, array, stride, offset)
                structs[array] = self._structs(heads[number], blocks * stride, page)
        self.homes = tuple(homes[number] for number in range(len(heads)))
        self.structs = tuple(structs[array] for array in range(len(structs)))

    def _structs(self, one: Heads, pages: int, page: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        placement = self._core.placement
        sharding = placement.whole
        if placement.mesh is not None:
            axes = head_axes(placement.mesh, placement.batch_axes, one.heads)
            sharding = NamedSharding(placement.mesh, PartitionSpec(None, None, axes))
        shapes = ((pages, page, one.heads * n) for n in (one.key_features, one.value_features))
        dtype = exact_dtype(one.dtype)
        return tuple(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape in shapes)

    def allocate(self) -> None:
        """Make the arrays."""
        with self._core.locked():
            self.stored = jax.tree.map(
                lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), self.structs
            )
        self.perform_cache_copy({name: ([0], [0]) for name in self.cache_allocators})  # Compiles.

    def perform_cache_copy(self, blocks: dict[str, tuple[list[int], list[int]]]) -> None:
        """For a request with several answers, each of which needs its own last page."""
        with self._core.locked():
            stored = list(self.stored)
            for table, array, stride, offset in self.homes:
                for pair in zip(*blocks[self.allocators[table].layer_type]):
                    pages = np.array(pair, np.int32) * stride + offset
                    stored[array] = tuple(_with_copy(x, *pages) for x in stored[array])
            self.stored = tuple(stored)

    def release_memory(self) -> int:
        """Move the arrays to the host. It gives the number of their bytes."""
        with self._core.locked():
            if self.stored is None:
                return 0
            self._on_host, self.stored = jax.tree.map(np.array, self.stored), None
            return sum(array.nbytes for array in jax.tree.leaves(self._on_host))

    def restore_memory(self) -> bool:
        """Move them back."""
        with self._core.locked():
            if self.stored is None:
                own = self._core.placement.own
                stored = jax.tree.map(lambda x, s: own(x, s.sharding), self._on_host, self.structs)
                self._on_host, self.stored = None, stored
        return True


@jax.jit(donate_argnums=0)
def _with_copy(pages: jax.Array, source: Any, target: Any) -> jax.Array:
    return pages.at[target].set(pages[source])
