"""The parts of transformers that it does not document. Importing this imports transformers."""

from torch_bridge.compat import member, private

LoadConfig = private("transformers.modeling_utils:LoadStateDictConfig")
conversions_of = private("transformers.conversion_mapping:get_model_conversion_mapping")
convert_and_load = private("transformers.core_model_loading:convert_and_load_state_dict_in_model")
revert_conversions = private("transformers.core_model_loading:revert_weight_conversion")
without_ties = private("transformers.modeling_utils:remove_tied_weights_from_state_dict")
with_variant = private("transformers.modeling_utils:_add_variant")
resolve_revision = private("transformers.utils.hub:resolve_revision")
AutoClass = private("transformers.models.auto.auto_factory:_BaseAutoModelClass")
class_for = private("transformers.models.auto.auto_factory:_get_model_class")
classes_of = member("AutoClass._model_mapping")
has_adapters = member("PreTrainedModel._hf_peft_config_loaded")
unsaved_keys = member("PreTrainedModel._keys_to_ignore_on_save")
IF_PRESENT = {"_raise_exceptions_for_missing_entries": False}  # For `cached_file`.
CHOSEN_ATTENTION = "_attn_implementation_internal"  # In the `__dict__` of a config.
