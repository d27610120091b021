"""The record of what a platform can do."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax import lax

from torch_bridge.options import Options


class Kernel(enum.Enum):
    """A way to compute operators that beats their generic rule on some platform."""

    PALLAS = "products, their epilogues and short attention too in tiles, in Pallas"
    SPLASH_ATTENTION = "long attention by JAX's kernel for TPUs"
    CUDNN_ATTENTION = "long attention by cuDNN, where that is installed"
    TILED_ATTENTION = "long attention by our Pallas kernel, which takes any mask"
    BLOCKED_ATTENTION = "long attention in blocks, in plain XLA"
    NATIVE = "float32 products, convolutions and reductions by the machine code of `native/`"
    SINGLE_KEY = "the scores for one key as a sum, since XLA compiles each such product anew"
    FEW_ROWS = "a linear layer on a few rows with its factors swapped, and on one row in parts"
    SCATTERED_SLICE = "a write of one slice as a scatter of rows, which XLA does not repeat"
    LIVE_ROWS = "large products without their padding and their rows of zeros"
    FOLDED_SUMS = "a reduction over a vocabulary, in a loss, by slices first"
    CONVOLUTION_BY_SLICES = "small and depthwise convolutions as products or sums of slices"
    POOLING_BY_SLICES = "small windows as slices, in the place of XLA's windowed reduction"
    PACKED_SORT = "floats and their positions sorted as one array of int64"
    RAGGED_DOT = "grouped products by XLA's own operator"
    TILED_GROUPS = "grouped products by our Pallas kernel for GPUs"
    SPLIT_GROUPS = "grouped products with their rows shared out over a mesh"


_OUTSIDE_XLA = {
    Kernel.NATIVE,
    Kernel.SPLASH_ATTENTION,
    Kernel.CUDNN_ATTENTION,
    Kernel.TILED_ATTENTION,
    Kernel.TILED_GROUPS,
}


class Fault(enum.Enum):
    """Something that a platform's compiler gets wrong, and that a rule or a mend works around."""

    MAX_DROPS_NAN = "a windowed maximum may skip a NaN"
    SVD_ABORTS = "the compiler may end the process on JAX's singular value decomposition"
    ROUNDS_TWICE = "a value that is computed in two places may be rounded differently in each"
    WRITE_READS_ITSELF = "a write into an array may read elements that it has just replaced"
    SHARES_PADDING = "on a mesh, two windows over one array may be padded with the same value"
    SPLIT_WINDOWS = "on a mesh, a convolution, pooling or dilation along a split axis may be wrong"
    LONE_STRIDE = "on a mesh, a strided slice of one element may take another"
    SLICED_PADDING = "on a mesh, the compiler may end the process on a slice of nothing but padding"
    BITS_CRASH = "the compiler may end the process on `&` or `|` after a cast to fewer bits"
    LATE_TRANSPOSE = "a bfloat16 product may not run if its left factor was transposed and changed"
    REPEATS_CHAINS = "each use of a value may repeat the whole chain of arithmetic behind it"
    LIBRARY_SUMS = "a reduction that is fused for a library may be wrong, or end the process"


# Those of the partitioner, which all platforms share.
ON_A_MESH = (Fault.SHARES_PADDING, Fault.SPLIT_WINDOWS, Fault.LONE_STRIDE, Fault.SLICED_PADDING)


class Tuning(NamedTuple):
    """XLA's options that make a train step faster together, on these kinds of chip or on all."""

    options: Mapping[str, Any]
    kinds: tuple[str, ...] = ()  # As `jax.Device.device_kind` has them.


@dataclasses.dataclass(frozen=True)
class Target:
    """What a graph is lowered for: a platform, and with `under`, a wrapper's settings."""

    name: str  # As JAX names the platform when it lowers or exports.
    torch_device: str | None  # The type of torch's devices that have the same memory.
    index_bits: int  # The widest integers that the chip computes on without emulation.
    float_bits: int  # The same for floats.
    switches: str  # The one of torch's backends whose switches of precision apply.
    precisions: Mapping[str, lax.Precision] = dataclasses.field(hash=False)  # By torch's setting.
    # By dtype, the lowest precision that keeps all its bits. Those left out go by the setting.
    exact_precisions: Mapping[str, lax.Precision] = dataclasses.field(hash=False)
    # The floats narrower than float32 that XLA takes as they are. Others are widened first.
    narrow_products: tuple[str, ...]
    narrow_convolutions: tuple[str, ...]
    rounds_products: bool  # Whether a product's float32 sums might cost a trip through memory.
    summed_products: tuple[str, ...]  # The dtypes for which XLA has no matrix product.
    # By name, the operators that run on the host if their first operand has one of these dtypes.
    lacks: Mapping[str, tuple[str, ...]] = dataclasses.field(hash=False)
    passes: tuple[str, ...]
    kernels: tuple[Kernel, ...]  # In order of preference.
    asked_kernels: tuple[Kernel, ...]  # What kernels="pallas" puts ahead of those.
    long_attention: int  # The number of scores for one head from which a kernel pays.
    pallas: str  # The form of our Pallas kernels, "mosaic" or "triton".
    pallas_dtypes: tuple[str, ...]
    interprets_pallas: bool
    xla_options: Mapping[str, Any] = dataclasses.field(hash=False)
    # More of them, for a program that overwrites large inputs whose old values it also reads.
    in_place_options: Mapping[str, Any] = dataclasses.field(hash=False)
    faults: tuple[Fault, ...]
    averted: tuple[Fault, ...]  # More faults, which `xla_options` keep away.
    tunings: tuple[Tuning, ...] = dataclasses.field(default=(), hash=False)
    rows_to_scan: int = 0  # With fewer in their products, large layers on one device stay unrolled.
    keeps_barriers: bool = True  # Whether an optimization barrier is still there when XLA fuses.
    matmul_precision: str = "highest"
    convolution_precision: str = "highest"
    recurrent_precision: str = "highest"
    checks: bool = True
    mesh: Any = None
    batch_axes: tuple[Any, ...] = ()  # The axes of the mesh that split a batch.
    expert_axis: Any = None  # The one that splits stacks of experts, where their number divides.

    def tunings_for(self, kind: str) -> list[Mapping[str, Any]]:
        """The groups of options that suit a kind of chip."""
        return [options for options, kinds in self.tunings if not kinds or kind in kinds]

    def without(self, *unwanted: Kernel) -> "Target":
        """The target without these kernels."""
        return dataclasses.replace(
            self, kernels=tuple(x for x in self.kernels if x not in unwanted)
        )

    def within_xla(self) -> "Target":
        """The target without the default kernels that XLA only calls."""
        return self.without(*_OUTSIDE_XLA)

    def is_native(self, dtype: Any) -> bool:
        """Whether our own machine code takes the products of a dtype, be it torch's or NumPy's."""
        return Kernel.NATIVE in self.kernels and str(dtype).removeprefix("torch.") == "float32"

    def without_options(self) -> "Target":
        """The target of a function that the caller compiles, with XLA's defaults."""
        faults = (*self.faults, *self.averted)
        return dataclasses.replace(self.without(Kernel.NATIVE), faults=faults, averted=())

    def under(
        self, options: Options, matmul_precision: str, mesh: Any = None, batch_axes: Any = ()
    ) -> "Target":
        """The target with a wrapper's options and torch's setting. The user has the last word."""
        kernels = (self.within_xla() if options.kernels == "xla" else self).kernels
        kernels = (*self.asked_kernels * (options.kernels == "pallas"), *kernels)
        unwanted = () if mesh is None else (Kernel.PALLAS, Kernel.NATIVE)  # XLA cannot split those.
        own = options.compiler_options()
        return dataclasses.replace(
            self,
            kernels=tuple(kernel for kernel in kernels if kernel not in unwanted),
            xla_options={**self.xla_options, **own},
            in_place_options={**self.in_place_options, **own},
            matmul_precision=matmul_precision,
            checks=options.checks,
            mesh=mesh,
            batch_axes=batch_axes,
        )
