"""torch's private APIs for tensor subclasses and narrow weights."""

from torch_bridge.compat import private

asks_subclasses = private("torch._C:_is_torch_function_enabled")
pack_int4 = private("torch:_convert_weight_to_int4pack_for_cpu")
scaled_mm = private("torch:_scaled_mm")
