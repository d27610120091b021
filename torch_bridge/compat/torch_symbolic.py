"""torch's private APIs for symbolic sizes, which take seconds to import."""

from torch_bridge.compat import private

ConstantSource = private("torch._dynamo.source:ConstantSource")
DimDynamic = private("torch.fx.experimental.symbolic_shapes:DimDynamic")
FloorDiv = private("torch.utils._sympy.functions:FloorDiv")
ShapeEnv = private("torch.fx.experimental.symbolic_shapes:ShapeEnv")
UNBOUNDED = private("torch.utils._sympy.numbers:int_oo")
infer_size = private("torch._prims_common:infer_size")
replaying_views = private("torch.autograd:_force_original_view_tracking")
sym_node = private("torch.fx.experimental.sym_node")
view_strides = private("torch._subclasses.fake_impls:_compute_stride")
python_dispatcher = private("torch._dispatch.python:enable_python_dispatcher")

# The functions whose calls into C++ only reshape, or run autograd's formulas.
TAKING_SHORT_CUTS = [
    private(name).__qualname__
    for name in ("torch._decomp.decompositions:matmul", "torch.autograd.graph:_engine_run_backward")
]
# The functions that compute nothing but strides, or facts about them.
LAYING_OUT = [
    view_strides.__qualname__,
    "_maybe_broadcast.<locals>.should_expand",
    *(
        private(f"torch._prims_common:{name}").__qualname__
        for name in (
            "_is_non_overlapping_and_dense_or_false",
            "are_strides_like_channels_last_or_false",
            "check_contiguous_sizes_strides",
            "compute_elementwise_output_logical_to_physical_perm",
            "is_channels_last_contiguous_2d",
            "is_channels_last_contiguous_3d",
            "is_contiguous",
        )
    ),
]
