"""torch's private APIs for symbolic sizes, which take seconds to import."""

from torch_bridge.compat import private

ConstantSource = private("torch._dynamo.source:ConstantSource")
DimDynamic = private("torch.fx.experimental.symbolic_shapes:DimDynamic")
ShapeEnv = private("torch.fx.experimental.symbolic_shapes:ShapeEnv")
UNBOUNDED = private("torch.utils._sympy.numbers:int_oo")
python_dispatcher = private("torch._dispatch.python:enable_python_dispatcher")
