"""Records operators that return views, and operators that write to their arguments."""

import operator as python_operator
from typing import Any

import torch
from torch import fx

from torch_bridge.capture import aliases
from torch_bridge.capture.aliases import Alias, Step
from torch_bridge.capture.recorder import alias_of
from torch_bridge.capture.tracer import Tracer
from torch_bridge.compat import torch_private
from torch_bridge.errors import Untraceable
from torch_bridge.ir.graph import spec_of, strided_read
from torch_bridge.ir.schemas import functional_form, on_copies, overloads, schema_of, tensors_in
from torch_bridge.ops.registry import has_rule

aten = torch.ops.aten
_NO_CHANGE = (aten.alias.default, aten.detach.default)
_RESHAPING = (aten.slice.Tensor, aten.view.default, aten.expand.default)


def cast(tracer: Tracer, tensor: torch.Tensor, dtype: torch.dtype) -> fx.Node:
    """The node of a traced tensor's value in a dtype."""
    if tensor.dtype != dtype:
        tensor = tracer.call(aten._to_copy.default, {"self": tensor, "dtype": dtype})
    return tracer.recorder.node(tensor)


def record_view(tracer: Tracer, operator: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """Make the tensors of `result` share the memory of the first argument."""
    recorder, base = tracer.recorder, args[0]
    node, alias = recorder.node(base), alias_of(base)
    cell, spec = alias.cell, spec_of(result)
    cell.is_reshaped |= operator is aten.view.default
    if operator in _NO_CHANGE or (operator in _RESHAPING and _same_static_shape(base, result)):
        recorder.attach(result, Alias(cell, alias.steps, node, alias.writes))
        return result
    if tensors_in(args[1:]) or not has_rule(operator, args, kwargs):
        return _record_strided(tracer, operator, base, result)
    step = Step(operator, tuple(args[1:]), kwargs, spec)
    view = aliases.take_step(recorder, node, step)
    if isinstance(result, torch.Tensor):
        recorder.attach(result, Alias(cell, (*alias.steps, step), view, alias.writes))
        return result
    for item, part in enumerate(result):
        piece = recorder.emit(python_operator.getitem, (view, item), {}, spec[item])
        steps = (*alias.steps, step._replace(item=item))
        recorder.attach(part, Alias(cell, steps, piece, alias.writes))
    return result


def _same_static_shape(base: torch.Tensor, result: torch.Tensor) -> bool:
    return all(type(size) is int for size in (*base.shape, *result.shape)) and (
        base.shape == result.shape
    )


def _record_strided(tracer: Tracer, operator: Any, base: torch.Tensor, result: Any) -> Any:
    """Any view is some strides over the memory of its base, provided that we have all of that."""
    recorder, cell = tracer.recorder, alias_of(base).cell
    root = cell.node.meta["spec"]
    form = tracer.inputs.forms.get(cell.source)  # type: ignore[arg-type]
    tracer.reads_storage |= form is not None
    if recorder.pads:
        recorder.symbols.reads_layouts = True
    size = 1
    for stride, length in sorted(zip(cell.strides, root.shape)):
        size = size * length if length == 1 or stride == size else -1
    for view in tensors_in(result):
        last = sum((length - 1) * step for length, step in zip(view.shape, view.stride()))
        inside = view.numel() == 0 or view.storage_offset() + last < size
        if not inside or view.dtype != root.dtype or (form is not None and form.offset):
            raise Untraceable(
                f"{operator} at {recorder.here['where']} reads memory around a tensor that is a "
                "slice of another. Call .clone() on the tensor first"
            )
        place = list(view.shape), list(view.stride()), view.storage_offset()
        step = Step(strided_read, (list(cell.strides), *place), {}, spec_of(view))
        node = aliases.take_step(recorder, cell.node, step)
        recorder.attach(view, Alias(cell, (step,), node, len(cell.regions)))
    return result


def record_write(tracer: Tracer, operator: Any, named: dict[str, Any]) -> Any:
    """Record an in-place or `out=` operator as a functional one and a new value for its targets."""
    schema = schema_of(operator)
    args, kwargs = schema.arrange(named)
    if torch.Tag.inplace_view in operator.tags:
        return _record_new_layout(tracer, operator, args, kwargs)
    targets = tensors_in([named[name] for name in schema.written])
    functional = functional_form(operator)
    if functional is not None:
        if "self" not in schema.written and "dtype" not in named:
            named = named | {"dtype": targets[0].dtype}
        results = tensors_in(tracer.call(functional, named))
        for target, value in zip(targets, results, strict=True):
            _assign(tracer, operator, target, value, _indices(tracer, functional, named))
        returns = torch_private.schema(operator).returns
        returned = [named[name] for name in schema.written] if returns else [None]
        return returned[0] if len(returned) == 1 else tuple(returned)
    decomposed = tracer.decompose(operator, args, kwargs)
    if decomposed is not NotImplemented:
        return decomposed
    pure = on_copies(operator)
    meta: dict[str, Any] = {"stream": tracer.recorder.stream()} if schema.is_seeded else {}
    results = tracer.record(
        pure, args, kwargs, *tracer.shapes(pure, args, kwargs), host=True, **meta
    )
    for target, value in zip(targets, results[len(results) - len(targets) :]):
        _assign(tracer, operator, target, value, ())
    written = iter(targets)
    returned = [
        next(written) if declared.alias_info else value
        for declared, value in zip(torch_private.schema(operator).returns, results)
    ]
    return tuple(returned) if len(returned) > 1 else next(iter(returned), None)


def _note_write(tracer: Tracer, alias: Alias) -> None:
    """`reshape` and `contiguous` copy or not by the strides, which a write can bring to light."""
    recorder, node = tracer.recorder, alias.cell.node
    if recorder.pads and recorder.is_limited:
        is_copied = any(x.target is aten.clone.default for x in (node, *node.users))
        is_small = recorder.symbols.is_true and any(
            n in (0, 1) for n in recorder.symbols.point.values()
        )
        recorder.symbols.reads_layouts |= is_copied or is_small or alias.cell.is_reshaped


def _assign(
    tracer: Tracer, operator: Any, target: torch.Tensor, value: torch.Tensor, indices: Any
) -> None:
    if not torch.can_cast(value.dtype, target.dtype):
        raise RuntimeError(f"result type {value.dtype} can't be cast to {target.dtype}")
    if any(step == 0 and size > 1 for size, step in zip(target.shape, target.stride())):
        raise Untraceable(f"{operator} writes to a tensor whose elements share memory")
    _note_write(tracer, alias_of(target))
    node = cast(tracer, value, target.dtype)
    if value.shape == target.shape:
        aliases.write(tracer.recorder, alias_of(target), node, indices)
        return
    if target.numel() or alias_of(target).cell.source is not None:
        raise Untraceable(f"{operator} changes the shape of a tensor in place")
    target.resize_(value.shape)
    tracer.recorder.attach(target, Alias(aliases.Cell(node, target.stride()), (), node, 0))


def _indices(tracer: Tracer, functional: Any, named: dict[str, Any]) -> tuple[Any, ...]:
    """The indices outside which an operator leaves its target as it was, if it has such."""
    indices: list[Any] = []
    if functional is aten.index_copy.default and named["self"].ndim:
        indices = [None] * (named["dim"] % named["self"].ndim) + [named["index"]]
    elif functional is aten.index_put.default:
        indices = list(named["indices"])
    elif functional is aten.scatter.src and named["index"].ndim == named["self"].ndim > 0:
        index = named["index"]
        for axis, size in enumerate(index.shape):
            line = tracer.call(aten.arange.default, {"end": size, "device": index.device})
            shape = [size] + [1] * (index.ndim - axis - 1)
            indices.append(tracer.call(aten.view.default, {"self": line, "size": shape}))
        indices[named["dim"]] = index
    if any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(indices)):
        return ()
    return tuple(tracer.recorder.nodes(indices))


def _record_new_layout(tracer: Tracer, operator: Any, args: Any, kwargs: Any) -> torch.Tensor:
    """Operators such as `unsqueeze_` make a tensor into a view of its former self."""
    tensor = args[0]
    name = operator.__name__.removesuffix(".default").replace("_.", ".").removesuffix("_")
    view = next((op for op in overloads(name) if op.is_view), None)
    if operator is aten.resize_.default and list(tensor.shape) == list(args[1]):
        return tensor
    if view is None or tracer.inputs.number(tensor) is not None:
        raise Untraceable(
            f"{operator} at {tracer.recorder.here['where']} changes the shape or the memory of a "
            "tensor in place. Use the form that returns a new tensor"
        )
    viewed = tracer.call(view, schema_of(view).bind(args, kwargs))
    operator(*args, **kwargs)
    tracer.recorder.attach(tensor, alias_of(viewed))
    return tensor
