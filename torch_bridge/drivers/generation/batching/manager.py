"""transformers' continuous-batching manager, for a compiled model."""

import copy
from typing import Any

import jax
from transformers import ContinuousBatchingConfig

from torch_bridge.compat import transformers_batching as hf
from torch_bridge.drivers.generation.batching.pages import Pages
from torch_bridge.drivers.generation.batching.processor import Processor
from torch_bridge.drivers.generation.batching.requests import Sampling
from torch_bridge.drivers.generation.batching.steps import HEIGHT, Steps, ladder
from torch_bridge.drivers.generation.shapes import Shapes
from torch_bridge.errors import BridgeError
from torch_bridge.ir.sizes import bucket
from torch_bridge.stages import Core, Program
from torch_bridge.xla.memory import shard_bytes

_REQUESTS, _BATCH_TOKENS = 64, 512  # In one step, by default.
_LEAST_CACHE, _USUAL_LENGTH = 2**14, 2**13  # Tokens.
# These are about PyTorch's own steps. Without room on the host, a request that has to give up its
# pages reads its tokens again.
_UNUSED = {
    "use_async_batching": False, "use_cuda_graph": False, "default_compile_level": 0,
    "varlen_compile_config": None, "decode_compile_config": None, "max_blocks_per_request": 0,
    "per_request_processors": False, "cpu_offload_space": 0.0,
}  # fmt: skip


class Manager(hf.Manager):
    """Its `model` is a stand-in, which is never called."""

    def __init__(self, model: Any, config: Any, settings: Any, hints: Any) -> None:
        self._core: Core = model._bridge_run.core
        if model.config.is_encoder_decoder or self._core.placement.spans_processes:
            raise BridgeError(
                "continuous batching is for a model without an encoder, in one process. "
                "Use generate"
            )
        self._steps = Steps(self._core, model._bridge_path)
        settings = copy.copy(settings or ContinuousBatchingConfig())
        vars(settings).update(_UNUSED)
        requests = min(getattr(hints, "num_requests", 0) or _REQUESTS, _REQUESTS)
        share = 0.6 if self._core.runner.memory.on_host else 0.8
        for name, default in (
            ("max_requests_per_batch", requests),
            ("max_batch_tokens", _BATCH_TOKENS),
            ("max_memory_percent", share),
        ):
            if getattr(settings, name) is None:
                setattr(settings, name, default)
        super().__init__(model, config, settings, hints)
        processors = self.logit_processor.logits_processor  # type: ignore[has-type]
        self.logit_processor = Sampling(processors, bool(config.do_sample))
        self._positions = Shapes(model, self._core.placement).positions
        prompts, answers = (getattr(hints, f"max_{x}_length", 0) for x in ("prompt", "generated"))
        self._length = prompts + answers or self._positions or _USUAL_LENGTH
        settings = self.continuous_batching_config
        self._sizes = {
            1: ladder(1, settings.max_requests_per_batch),
            HEIGHT: ladder(HEIGHT, -(-settings.max_batch_tokens // HEIGHT)),
        }

    def switch_to_cb_friendly_attn(self, *_: Any) -> None:
        """The model keeps its attention, for whoever else calls it."""

    def lower(self) -> list[jax.stages.Lowered]:
        """The programs that decode, and then those that read prompts. Nothing is allocated."""

        def lowered(program: Program) -> jax.stages.Lowered:
            return program.lower().staged

        pages = self._pages()
        shapes = ((size, height) for height, sizes in self._sizes.items() for size in sizes)
        return [self._steps.program(pages, *shape, lowered) for shape in shapes]

    def _get_batch_processor(self) -> Any:
        if self.batch_processor is not None:
            return super()._get_batch_processor()
        pages = self._pages()
        if shortage := self._core.runner.memory.shortage(shard_bytes(pages.structs)):
            raise BridgeError(
                f"the cache does not fit. {shortage}. Lower num_blocks or page_size, or use a mesh"
            )
        pages.allocate()
        self._use_prefix_sharing = pages.use_prefix_sharing
        return Processor(self, self._steps, pages, self._sizes, self._positions)

    def _pages(self) -> Pages:
        """As many as were asked for. Else enough for a full batch, or as many as fit."""
        core, settings = self._core, copy.copy(self.continuous_batching_config)
        most = self._sizes[HEIGHT][-1] * HEIGHT

        def pages() -> Pages:
            return Pages(core, settings, self._steps.heads, most, self._positions)

        if not (core.placement.shares_memory or core.placement.is_absent):
            with core.locked():  # The weights come first.
                for weight in core.model.parameters():
                    core.store.slot(weight).readable()
        if settings.num_blocks is not None or settings.num_sectors is not None:
            return pages()
        settings.num_blocks = 1
        each = -(-min(self._length, pages().read_cache_limit or self._length) // settings.page_size)
        wanted = max(each * settings.max_requests_per_batch, _LEAST_CACHE // settings.page_size)
        settings.num_blocks = bucket(wanted)
        while settings.num_blocks > 1 and core.runner.memory.shortage(
            int(shard_bytes(pages().structs) / settings.max_memory_percent)
        ):
            settings.num_blocks = settings.num_blocks * 3 // 4
        return pages()


class Batching:
    """What a stand-in adds to a transformers model. `generate_batch` and the rest lead here."""

    _bridge_run: Any
    _bridge_path: str
    generation_config: Any

    def init_continuous_batching(
        self, generation_config: Any = None, continuous_batching_config: Any = None,
        workload_hints: Any = None,
    ) -> Manager:  # fmt: skip
        """A manager whose steps are compiled."""
        config = generation_config or self.generation_config
        settings = continuous_batching_config or getattr(config, "continuous_batching_config", None)
        kept = self._cached_continuous_batching_manager
        return kept or Manager(self, config, settings, workload_hints)

    # Among the model's attributes, a busy manager would count as state that changes on each step.
    @property
    def _cached_continuous_batching_manager(self) -> Any:
        return self._bridge_run.core.variants.get(Manager, {}).get(self._bridge_path)

    @_cached_continuous_batching_manager.setter
    def _cached_continuous_batching_manager(self, manager: Any) -> None:
        self._bridge_run.core.variants.setdefault(Manager, {})[self._bridge_path] = manager

    @_cached_continuous_batching_manager.deleter
    def _cached_continuous_batching_manager(self) -> None:
        self._cached_continuous_batching_manager = None
