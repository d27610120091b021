"""safetensors' private APIs."""

from torch_bridge.compat import private

DTYPES = private("safetensors.torch:_TYPES")  # torch's dtypes, by their names in a file.
