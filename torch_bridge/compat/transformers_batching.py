"""What lies behind transformers' continuous-batching manager. Importing this imports it."""

from typing import Any

from torch_bridge.compat import private

_PACKAGE = "transformers.generation.continuous_batching"
Manager: Any = private(f"{_PACKAGE}.continuous_api:ContinuousBatchingManager")
Processor: Any = private(f"{_PACKAGE}.continuous_api:ContinuousBatchProcessor")
PagedCache: Any = private(f"{_PACKAGE}.cache:PagedAttentionCache")
layers_by_type = private(f"{_PACKAGE}.cache:group_layers_by_attn_type")
SCHEDULERS = private(f"{_PACKAGE}.scheduler:SCHEDULER_MAPPING")
# The methods that our subclasses replace, which would otherwise go unnoticed if they were renamed.
for _name in (
    "continuous_api:ContinuousBatchingManager._get_batch_processor",
    "continuous_api:ContinuousBatchingManager.switch_to_cb_friendly_attn",
    "continuous_api:ContinuousBatchProcessor._generation_step",
    "continuous_api:ContinuousBatchProcessor._handle_request_error",
    "cache:PagedAttentionCache.perform_cache_copy",
    "cache:PagedAttentionCache.release_memory",
    "cache:PagedAttentionCache.restore_memory",
    "scheduler:Scheduler.add_waiting_request",
    "scheduler:Scheduler.clear_cancelled_requests",
):
    private(f"{_PACKAGE}.{_name}")
