"""torch's private APIs for its higher-order operators."""

from torch_bridge.compat import private

scan_by_halves = private("torch._higher_order_ops.associative_scan:generic_associative_scan")

# The modules and names of functions that are known by their frames.
FLEX = "torch.nn.attention.flex_attention"
FLEX_DEVICE_CHECK = FLEX, "_validate_device"
TRANSFORMERS_FLEX_MASK = "transformers.masking_utils", "flex_attention_mask"
COMPILED = "torch._dynamo.eval_frame", "compile_wrapper"
