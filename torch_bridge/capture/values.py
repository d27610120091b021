"""Computes nodes in PyTorch from the call's real tensors, for code that has to see a value."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import torch
from torch import fx

from torch_bridge.compat import torch_private
from torch_bridge.errors import Untraceable
from torch_bridge.ir.graph import SYMBOLIC, ancestors, extract
from torch_bridge.ir.schemas import overloads
from torch_bridge.ops.lowering import Lowering, key_from_seed
from torch_bridge.state.convert import CPU, host_copy, to_torch
from torch_bridge.targets import PORTABLE
from torch_bridge.xla.status import Status

_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
_SCATTERS = [x for name in ("slice", "select", "diagonal") for x in overloads(f"{name}_scatter")]


def concrete(value: Any) -> Any:
    """A symbolic size as it is in the call that is captured; anything else as it is."""
    if not isinstance(value, SYMBOLIC):
        return value
    true_value = getattr(value.node.shape_env, "true_value", None)
    return true_value(value.node) if true_value else value.node.hint


def depends_on_data(node: fx.Node) -> bool:
    """Whether a captured node varies by more than symbolic sizes."""
    sources = ancestors([node], lambda source: not source.meta["varies"])
    inputs = (x for x in sources if x.op == "placeholder" or "stream" in x.meta)
    return any(source.meta["varies"] for source in inputs)


@contextlib.contextmanager
def really() -> Iterator[None]:
    """Inside, PyTorch computes on real tensors, whatever is being traced or cast around."""
    with (
        torch_private.no_dispatch_modes(),
        torch_private.no_function_modes(),
        torch_private.no_autocast(),
        torch.no_grad(),
    ):
        yield


class Evaluator:
    """Evaluates only the ancestors of what is asked for, each once.

    The passes do not keep devices apart, so a graph that has been through them needs one `device`.
    """

    def __init__(
        self, value_of: Callable[[Any], torch.Tensor] | None, seed: Callable[[], Any] | None,
        device: torch.device | None = None,
    ) -> None:  # fmt: skip
        self._value_of, self._seed, self._device = value_of, seed, device
        self._values: dict[fx.Node, Any] = {}
        self.has_values = value_of is not None

    def __call__(self, wanted: Any, where: str) -> Any:
        """`wanted`, a nest of nodes and constants, with real tensors in the place of the nodes."""
        roots: list[fx.Node] = []
        fx.map_arg(wanted, roots.append)
        with really():
            for node in sorted(ancestors(roots, self._values.__contains__)):
                if node not in self._values:
                    self._values[node] = self._compute(node, where)
        return fx.map_arg(wanted, self._values.__getitem__)

    def _compute(self, node: fx.Node, where: str) -> Any:
        if "literal" in node.meta:
            return node.meta["literal"]
        if node.op == "placeholder" or "stream" in node.meta:
            source = node.meta.get("source", 0)
            if self._value_of is None or self._seed is None or not isinstance(source, int):
                raise Untraceable(
                    f"the code at {where} needs the value of a tensor, which is not known while "
                    "JAX traces. Use a form that does not read it, like torch.where or torch.cond"
                )
            if node.op == "placeholder":
                return self._value_of(source).detach().to(node.meta["spec"].dtype)
            return self._draw(node, self._seed())
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        args, kwargs = fx.node.map_aggregate((args, kwargs), self._operand)
        # A graph does not promise the strides that `view` needs.
        target: Any = torch.reshape if node.target in _RESHAPES else node.target
        if node.target in _SCATTERS:  # They keep the strides of their base, overlaps included.
            args = (args[0].contiguous(), *args[1:])  # type: ignore[union-attr]
        return target(*args, **kwargs)

    def _operand(self, value: Any) -> Any:
        if self._device is not None and isinstance(value, (torch.Tensor, torch.device)):
            return value.to(self._device) if isinstance(value, torch.Tensor) else self._device
        return concrete(value)

    def _draw(self, node: fx.Node, seed: Any) -> Any:
        """Random numbers come from the rule, so that the program will draw the same ones."""
        alone = extract(node.graph, [node], cut={given: given for given in node.all_input_nodes})
        with jax.enable_x64():
            inputs = {given: host_copy(self._values[given]) for given in node.all_input_nodes}
            (drawn,) = Lowering(PORTABLE, key_from_seed(seed)).run(alone, inputs, Status())
            return jax.tree.map(lambda x: to_torch(x, node.meta.get("device") or CPU), drawn)
