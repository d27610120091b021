"""The stand-in for a transformers model. transformers prepares everything; this runs the loops."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import torch
from transformers import cache_utils as caches
from transformers.generation import GenerationMixin

from torch_bridge.drivers.generation.batching.manager import Batching
from torch_bridge.drivers.generation.cache import FixedCache, holds_only_attention, masks_its_window
from torch_bridge.drivers.generation.decode import Request, decode, fits_device
from torch_bridge.drivers.generation.loop import Unfit
from torch_bridge.drivers.generation.shapes import Shapes, has_fixed_cache_support
from torch_bridge.drivers.generation.stand_in import Run, StandIn
from torch_bridge.drivers.generation.windows import counted_in_tensors
from torch_bridge.errors import BridgeError
from torch_bridge.signature.template import converted
from torch_bridge.state.convert import to_torch
from torch_bridge.xla.signals import held

__all__ = ["Driver", "GenerationMixin"]


class _Encoder:
    """Runs an encoder through its program, at the length of a bucket."""

    def __init__(self, run: Run, encoder: torch.nn.Module, shapes: Shapes | None) -> None:
        self._bridge_run, self._encoder, self._shapes = run, encoder, shapes
        self._bridge_path = next(
            p for p, module in run.core.model.named_modules() if module is encoder
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._encoder, name)

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        padding = None if args or self._shapes is None else self._shapes.encoder_padding(inputs)
        return self._bridge_run.call_module(self._bridge_path, args, inputs, padding)


class Driver(Batching, StandIn):
    """Gives each of transformers' loops a fixed cache, and replaces the commonest loop."""

    config: Any

    @property
    def _original(self) -> Any:
        return self._bridge_run.core.model.get_submodule(self._bridge_path)

    def __call__(self, /, *args: Any, **inputs: Any) -> Any:
        cache = inputs.get("cache")
        if not isinstance(cache, FixedCache):
            with counted_in_tensors([cache]):
                return super().__call__(*args, **inputs)
        device, first = cache.shapes.tokens(inputs).device, not cache.has_run
        with held:  # What a signal's handler raises says nothing about the cache.
            try:
                kind, fields = cache.forward(inputs)
            except BridgeError:
                raise
            except Exception as error:
                if first:  # With the model's own cache it either works, or raises the true error.
                    raise Unfit from error
                raise
        fields = converted(fields, jax.Array, lambda a: cache.without_padding(to_torch(a, device)))
        return kind(**fields, cache=cache)

    def get_encoder(self, *args: Any, **kwargs: Any) -> Any:
        """The encoder of an encoder-decoder, compiled."""
        model = self._original
        encoder = model.get_encoder(*args, **kwargs)
        if args or kwargs or not self.config.is_encoder_decoder:
            return encoder
        pads = has_fixed_cache_support(model) and model.main_input_name == "input_ids"
        run = self._bridge_run
        return _Encoder(run, encoder, Shapes(model, run.core.placement) if pads else None)

    def _valid_auto_compile_criteria(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def _prefill(self, input_ids: Any, config: Any, model_kwargs: Any, **options: Any) -> Any:
        """Read the prompt once, even if the device's loop has given up after that."""
        cache = model_kwargs.get("cache")
        if isinstance(cache, FixedCache) and cache.prefilled is not None:
            outputs, cache.prefilled = cache.prefilled, None
            return outputs
        return super()._prefill(input_ids, config, model_kwargs, **options)  # type: ignore[misc]

    def _sample(
        self, input_ids: torch.Tensor, logits_processor: Any, stopping_criteria: Any,
        generation_config: Any, synced_gpus: bool = False, streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:  # fmt: skip
        own = input_ids, logits_processor, stopping_criteria, generation_config

        def on_device(cache: Any) -> Any:
            kwargs = {name: value for name, value in model_kwargs.items() if name != "tokenizer"}
            request = Request(*own, streamer, kwargs)
            if synced_gpus or not fits_device(self._original, cache, request):
                raise Unfit
            cache.pad_batch(len(input_ids), kwargs)
            return decode(self, cache, request)

        loop = functools.partial(super()._sample, *own, synced_gpus, streamer)  # type: ignore[misc]
        return self._search(loop, input_ids, generation_config, model_kwargs, on_device)

    def _beam_search(self, input_ids: torch.Tensor, generation_config: Any, **kwargs: Any) -> Any:
        loop = functools.partial(super()._beam_search, input_ids)  # type: ignore[misc]
        kwargs["generation_config"] = generation_config
        return self._search(loop, input_ids, generation_config, kwargs)

    def _assisted_decoding(
        self, input_ids: torch.Tensor, generation_config: Any, inputs_tensor: Any, **kwargs: Any
    ) -> Any:
        def loop(**kwargs: Any) -> Any:
            if isinstance(kwargs.get("cache"), FixedCache):
                kwargs["cache"].all_logits = True
            return assisted(input_ids, inputs_tensor=inputs_tensor, **kwargs)

        assisted = super()._assisted_decoding  # type: ignore[misc]
        kwargs["generation_config"] = generation_config
        return self._search(loop, input_ids, generation_config, kwargs)

    def _search(
        self, loop: Callable[..., Any], input_ids: torch.Tensor, config: Any,
        kwargs: dict[str, Any], on_device: Callable[[FixedCache], Any] | None = None,
    ) -> Any:  # fmt: skip
        """Take the fastest way that fits: the device's loop, else `loop` on the best cache."""
        original, embeddings = kwargs.get("cache"), kwargs.get("inputs_embeds")
        expected = config.max_length + (0 if embeddings is None else embeddings.shape[1])
        forgets = original is None and config.use_cache is False
        lowers = self._bridge_run.lowered is not None
        contents = self._empty_cache() if forgets else original
        if (
            contents is not None
            and has_fixed_cache_support(self)
            and holds_only_attention(contents)
            and (forgets or masks_its_window(self._original, contents, expected))
        ):
            cache, on_host = None, lambda cache: loop(**kwargs | {"cache": cache})
            for way in filter(None, [on_device] if lowers else [on_device, on_host]):
                if cache is None or cache.prefilled is None:
                    cache = FixedCache(self._bridge_run, self._bridge_path, contents, expected)
                cache.forgets = forgets
                try:
                    result = way(cache)
                except Unfit:
                    continue
                return result if lowers else _handed_back(result, cache, original, input_ids.device)
        if lowers:
            raise BridgeError(
                "only greedy search and sampling on the device can be lowered, and this model or "
                "these options need transformers' own loop. Use lower() on the model's forward"
            )
        return loop(**kwargs | self._other_cache(original, expected))

    def _empty_cache(self) -> Any:
        if not self._original._supports_default_dynamic_cache():
            return None
        cache = caches.DynamicCache(config=self.config)
        if self.config.is_encoder_decoder:
            return caches.EncoderDecoderCache(cache, caches.DynamicCache())
        return cache

    def _other_cache(self, cache: Any, expected: int) -> dict[str, Any]:
        """For recurrent and other special layers, transformers' own cache of fixed size."""
        if getattr(cache, "is_compileable", False):
            return {}
        fresh = type(cache) is caches.DynamicCache and not hasattr(cache, "_is_user_defined")
        compilable = getattr(self, "_can_compile_fullgraph", False)
        if fresh and compilable and not holds_only_attention(cache):
            size = Shapes(self, self._bridge_run.core.placement).capacity(expected)
            return {"cache": caches.StaticCache(self.config, size)}
        self._bridge_run.slow_path(
            f"{type(self).__name__} cannot decode over a cache of fixed size here, so a program "
            "may be compiled for each length. The original model's generate may be faster"
        )
        return {}


def _handed_back(result: Any, cache: FixedCache, original: Any, device: torch.device) -> Any:
    """Fill the caller's kind of cache, if anyone will see it."""
    returned = isinstance(result, dict) and result.get("cache") is cache
    if original is not None and (returned or getattr(original, "_is_user_defined", False)):
        with held:
            cache.give_back(device)
    if returned:
        return type(result)(**dict(result) | {"cache": original})
    return result
