"""The kernels, as Python functions that write LLVM's IR. Sizes are data, so each compiles once."""
