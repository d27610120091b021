"""Assertions that a model makes at run time. They become checks of the program."""

from typing import Any

from torch_bridge.ops.arrays import cast
from torch_bridge.ops.context import Context
from torch_bridge.ops.registry import rule


@rule("_assert_async", "_assert_scalar")
def _assert(ctx: Context, condition: Any, message: str = "") -> None:
    ctx.check(cast(condition, bool), message or "an assertion of the model failed")


@rule("sym_constrain_range", "sym_constrain_range_for_size")
def _constrain_range(ctx: Context, size: Any, *, min: int | None, max: int | None) -> None:
    size = cast(size, "int32")
    if min is not None:
        ctx.check(size >= min, f"{{}} is less than its lower bound {min}", size)
    if max is not None:
        ctx.check(size <= max, f"{{}} is more than its upper bound {max}", size)


# Shapes and dtypes are fixed in a program, and capture has checked them.
rule("_assert_tensor_metadata")(lambda ctx, *args, **kwargs: None)
