"""Rules that lower ATen operators to JAX, in files by family. Importing this registers them."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
