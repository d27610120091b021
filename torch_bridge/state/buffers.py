"""What a wrapper's `buffers` gives: a dict, a pytree and a method at once."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import torch


class Buffers(dict[str, Any]):
    """Buffers by name. Called, it is `nn.Module.buffers()`, whose name it has taken."""

    listing: Callable[..., Iterator[torch.Tensor]] | None = None

    def __call__(self, recurse: bool = True) -> Iterator[torch.Tensor]:
        return iter(()) if self.listing is None else self.listing(recurse)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


jax.tree_util.register_pytree_with_keys(
    Buffers,
    lambda d: ([(jax.tree_util.DictKey(name), d[name]) for name in sorted(d)], tuple(sorted(d))),
    lambda names, arrays: Buffers(zip(names, arrays)),
)
