"""Rewrites the nodes of a symbolic graph one by one, each by its masking rule."""

import operator
from typing import Any

import torch
from torch import fx

from torch_bridge.compat import torch_private
from torch_bridge.ir.graph import SYMBOLIC, Spec, pullback, subgraphs
from torch_bridge.ir.schemas import schema_of
from torch_bridge.ops.branching import HOLDERS
from torch_bridge.ops.registry import REPLACED
from torch_bridge.passes.padding.bodies import with_padded_bodies
from torch_bridge.passes.padding.bounds import Size, Unmaskable, is_symbolic
from torch_bridge.passes.padding.builder import Builder
from torch_bridge.passes.padding.registry import EVERY, RULES, WHOLE, Rule
from torch_bridge.passes.padding.rules.elementwise import elementwise, is_elementwise
from torch_bridge.passes.padding.values import Padded

_leaves = torch_private.pytree.tree_leaves


def _specs(spec: Any) -> list[Spec]:
    return [spec] if isinstance(spec, Spec) else [part for part in spec or () if part]


class Walk:
    """`values` has the padded results of the nodes so far."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.bounds = builder, builder.bounds
        self.values: dict[fx.Node, Any] = {}

    def true_spec(self, spec: Any) -> Any:
        """A Spec or a list of them, with terms for symbolic sizes."""
        if not isinstance(spec, Spec):
            return spec and [self.true_spec(part) for part in spec]
        return Spec(tuple(map(self.bounds.size, spec.shape)), spec.dtype)

    def sizes_of(self, node: fx.Node) -> list[Size]:
        """All the symbolic sizes and numbers that a node has to do with."""
        specs = (_specs(x.meta.get("spec")) for x in (node, *node.all_input_nodes))
        found = [size for some in specs for spec in some for size in spec.shape]
        found += [x for x in _leaves((node.args, node.kwargs)) if isinstance(x, SYMBOLIC)]
        found = [size for size in map(self.bounds.size, found) if is_symbolic(size)]
        inner = (one for graph in subgraphs(node) for one in graph.nodes)
        return found + [size for one in inner for size in self.sizes_of(one)]

    def step(self, node: fx.Node) -> None:
        """Rewrite a call. Raises `Unmaskable` if that takes some exact sizes."""
        if node.target is operator.getitem:
            self.values[node] = self.values[node.args[0]][node.args[1]]  # type: ignore[index]
            return
        p = self.builder
        held = with_padded_bodies(self, node) if node.target in HOLDERS else None
        p.begin(node)
        p.out = self.true_spec(node.meta["spec"])
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), self._argument)
        if held is not None:
            result = p.same(*held)
        else:
            result = self._masked(args, kwargs) if self.sizes_of(node) else p.same(*args, **kwargs)
        self.values[node] = self._padded(result, p.out)

    def _argument(self, value: Any) -> Any:
        return self.values[value] if isinstance(value, fx.Node) else self.bounds.size(value)

    def _masked(self, args: Any, kwargs: Any) -> Any:
        p, node = self.builder, self.builder.node
        target = args[0] if node.target is pullback else node.target
        if node.meta.keys() & {"host", "guess"} or target in REPLACED:
            raise Unmaskable
        if target in WHOLE:
            return self._whole(WHOLE[target], args, kwargs)
        rule = RULES.get(target) or (Rule(elementwise, ()) if is_elementwise(target) else None)
        if rule is None or node.target is pullback:
            raise Unmaskable
        args, kwargs = self._aligned(self._ordered(rule.along, args, kwargs), (args, kwargs))
        return rule.rewrite(p, *args, **kwargs)

    def _whole(self, rule: Rule, args: Any, kwargs: Any) -> Any:
        p = self.builder
        if p.node.target is not pullback:
            args, kwargs = self._aligned(self._ordered(rule.along, args, kwargs), (args, kwargs))
            target, args, kwargs, _ = rule.rewrite(p, p.node.target, *args, **kwargs)
            return p.instead(target, *args, **kwargs)
        args = self._aligned(self._ordered(rule.along, args[1], args[2]), args)
        target, own, options, cotangents, wanted = args
        zeroed = [p.filled(cotangent, 0) for cotangent in cotangents]
        target, masked, options, factor = rule.rewrite(p, target, *own, **options)
        before = [x.tensor.shape for x in _leaves(own) if isinstance(x, Padded)]
        after = [getattr(x, "tensor", x) for x in _leaves(masked)]
        after = [x.shape for x in after if isinstance(x, torch.Tensor)]
        if any(before[number] != after[number] for number in wanted):
            raise Unmaskable
        gradients = p.same(target, masked, options, zeroed, wanted)
        pairs = zip(wanted, gradients, strict=True)
        return [x if number or factor is None else x * factor for number, x in pairs]

    def _ordered(self, along: Any, args: Any, kwargs: Any) -> set[Size]:
        """The sizes of the axes that a rule wants in order."""
        p = self.builder
        shapes = [x.shape for x in _leaves((args, kwargs)) if isinstance(x, Padded)]
        shapes += [spec.shape for spec in _specs(p.out)]
        if isinstance(along, str) or callable(along):
            named = schema_of(p.node.target).bind(args, kwargs)
            if callable(along):
                return set(along(named))
            along = EVERY if named.get(along) is None else named[along]
        if along is EVERY:
            return {size for shape in shapes for size in shape}
        rank, dims = max(map(len, shapes), default=0), [along] if isinstance(along, int) else along
        chosen = (shape for shape in shapes if len(shape) == rank)
        return {shape[dim] for shape in chosen for dim in dims if -rank <= dim < rank}

    def _aligned(self, ordered: set[Size], arguments: Any) -> Any:
        """Axes of one size lie as in the largest operand. So nothing large is moved needlessly."""
        p = self.builder
        operands = [x for x in _leaves(arguments) if isinstance(x, Padded)]
        factored = [(x, axis, n) for x in operands for axis, n in zip(x.axes, x.shape) if axis[1:]]
        if not factored:
            return arguments
        # Sizes can be equal without showing it. They are then equal in the captured call too.
        shapes = [*(x.shape for x in operands), *(spec.shape for spec in _specs(p.out))]
        hints = {size: self.bounds.hint(size) for shape in shapes for size in shape}
        for _, axis, size in sorted(factored, key=lambda entry: entry[0].tensor.numel()):
            twins = (n for n, hint in hints.items() if hint == hints[size] and n != size)
            if size not in ordered and not any(self.bounds.may_be_equal(size, n) for n in twins):
                p.layouts[size] = axis

        def relaid(x: Any) -> Any:
            for dim, axis in enumerate(p.axes_for(x.shape) if isinstance(x, Padded) else ()):
                x = p.relaid(x, dim, axis)
            return x

        return fx.node.map_aggregate(arguments, relaid)

    def _padded(self, result: Any, spec: Any) -> Any:
        p = self.builder
        if not isinstance(spec, Spec):
            return spec and [self._padded(*pair) for pair in zip(result, spec, strict=True)]
        if isinstance(result, Padded):
            return result
        if result.ndim != len(spec.shape) or any(
            length != size for length, size in zip(result.shape, spec.shape) if type(size) is int
        ):
            raise Unmaskable
        result = result if result.dtype == spec.dtype else result.to(spec.dtype)
        return Padded(p.fit(result, p.padded_spec(spec).shape), p.axes_for(spec.shape))
