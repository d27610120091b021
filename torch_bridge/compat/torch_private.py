"""torch's private APIs."""

import torch

from torch_bridge.compat import MEMBERS, member, private

# Modes and the dispatcher
DeviceContext = private("torch.utils._device:DeviceContext")
DispatchKey = private("torch._C:DispatchKey")
DispatchKeySet = private("torch._C:DispatchKeySet")
DispatchMode = private("torch.utils._python_dispatch:TorchDispatchMode")
any_autocast = private("torch._C:_is_any_autocast_enabled")
dispatch_depth = private("torch._C:_len_torch_dispatch_stack")
dispatch_modes = private("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
excluded_keys = private("torch._C:_dispatch_tls_local_exclude_set")
forced_keys = private("torch._C:_ForceDispatchKeyGuard")
fp32_precision = private("torch._C:_get_fp32_precision_getter")
function_depth = private("torch._C:_len_torch_function_stack")
function_modes = private("torch.overrides:_get_current_function_mode_stack")
function_modes_enabled = private("torch._C:_is_torch_function_mode_enabled")
function_modes_on = private("torch._C:_EnableTorchFunction")
in_transform = private("torch._C:_are_functorch_transforms_active")
included_keys = private("torch._C:_dispatch_tls_local_include_set")
no_autocast = private("torch._C:_DisableAutocast")
no_dispatch = private("torch._C:_DisableTorchDispatch")
no_dispatch_modes = private("torch.utils._python_dispatch:_disable_current_modes")
no_function_modes = private("torch._C:DisableTorchFunction")
no_subclass_functions = private("torch._C:DisableTorchFunctionSubclass")
pop_dispatch_mode = private("torch.utils._python_dispatch:_pop_mode")
pop_function_mode = private("torch.overrides:_pop_mode")
push_dispatch_mode = private("torch.utils._python_dispatch:_push_mode")
push_function_mode = private("torch.overrides:_push_mode")
set_grad_enabled = private("torch._C:_set_grad_enabled")
set_tracing_state = private("torch._C:_set_tracing_state")
tracing_state = private("torch._C:_get_tracing_state")

# Operators
Namespace = private("torch._ops:_OpNamespace")
Operator = private("torch._ops:OperatorBase")
Overload = private("torch._ops:OpOverload")
Packet = private("torch._ops:OpOverloadPacket")
assert_async = private("torch:_assert_async")
decompositions = private("torch._decomp:decomposition_table")
grouped_mm = private("torch:_grouped_mm")
has_kernel = private("torch._C:_dispatch_has_kernel")
has_kernel_for = private("torch._C:_dispatch_has_kernel_for_dispatch_key")
open_range = private("torch:ops.profiler._record_function_enter_new")
pack_padded = private("torch:_pack_padded_sequence")
pad_packed = private("torch:_pad_packed_sequence")
reduction_number = private("torch.nn._reduction:get_enum")
resolve_packet = private("torch._C:_jit_resolve_packet")
call_kernel = member("Overload._op_dk")
overload_of = member("CustomOp._opoverload")
qualified_name = member("Packet._qualified_op_name")
schema = member("Overload._schema")

# Tensors without data
FakeTensor = private("torch._subclasses.fake_tensor:FakeTensor")
FakeTensorMode = private("torch._subclasses.fake_tensor:FakeTensorMode")
NeedsShape = private("torch._subclasses.fake_tensor:DynamicOutputShapeException")
NeedsValue = private("torch._subclasses.fake_tensor:DataDependentOutputException")
Unsupported = private("torch._subclasses.fake_tensor:UnsupportedOperatorException")
fake_tensor_log = private("torch._subclasses.fake_tensor:log")
no_torch_function = private("torch._C:_disabled_torch_function_impl")
subclass_tensor = private("torch:Tensor._make_subclass")
wrapper_tensor = private("torch:Tensor._make_wrapper_subclass")

# Autograd
after_backward = private("torch.autograd:Variable._execution_engine.queue_callback")
backward_task = private("torch._C:_current_graph_task_id")
current_node = private("torch._C:_current_autograd_node")
is_outside_function = private("torch._C:_is_fwd_grad_enabled")  # `Function.forward` turns it off.
is_whole_pass = private("torch.autograd:_is_checkpoint_valid")
keeps_graph = private("torch._C:_autograd._get_current_graph_task_keep_graph")
next_node_number = private("torch._C:_autograd._get_sequence_nr")
pop_saving_hooks = private("torch._C:_autograd._pop_saved_tensors_default_hooks")
push_saving_hooks = private("torch._C:_autograd._push_saved_tensors_default_hooks")
run_backward = private("torch.autograd.graph:_engine_run_backward")
saving_hooks = private("torch._C:_autograd._top_saved_tensors_default_hooks")
set_versions = private("torch._C:_autograd._unsafe_set_version_counter")
dual_level = member("forward_ad._current_level")
gradient_hooks = member("Tensor._backward_hooks")
input_metadata = member("Node._input_metadata")
node_number = member("Node._sequence_nr")
view_base = member("Tensor._base")

# Memory
TensorGuards = private("torch._C._dynamo.guards:TensorGuards")
data_address = private("torch._C:_data_address")
dict_version = private("torch._C._dynamo.guards:dict_version")
forbid_address = private("torch._C:_set_throw_on_mutable_data_ptr")
from_dlpack = private("torch._C:_from_dlpack")
has_storage = private("torch._C:_has_storage")
is_copy_on_write = private("torch._C:_is_cow_tensor")
lazy_clone = private("torch:_lazy_clone")
storage_address = private("torch._C:_storage_address")
storage_users = private("torch._C:_storage_Use_Count")
swap_contents = private("torch._C:_swap_tensor_impl")
to_dlpack = private("torch._C:_to_dlpack")
base_of = member("Tensor._base")
storage_id = member("Storage._cdata")
tensor_users = member("Tensor._use_count")
version = member("Tensor._version")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
TYPED_STORAGE = "_typed_storage"
MEMBERS.extend(f"Tensor.{name}" for name in (*TENSOR_HOOKS, TYPED_STORAGE))

# Modules and nests
apply_to_tensors = private("torch.nn:Module._apply")
call_module = private("torch.nn:Module._call_impl")
pytree = private("torch.utils._pytree")
buffers_of = member("Module._buffers")
children_of = member("Module._modules")
parameters_of = member("Module._parameters")
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_OVERRIDDEN = ("_apply", "_load_from_state_dict", "_named_members")
CALL, COMPILED_CALL = "_call_impl", "_compiled_call_impl"  # A module's call tries the second first.
MEMBERS.extend(f"Module.{name}" for name in (*HOOKS, *TABLES, *_OVERRIDDEN, COMPILED_CALL))
GLOBAL_HOOKS = {name: private(f"torch.nn.modules.module:_global{name}") for name in HOOKS}

# Not in every supported release: 2.11 cannot swap memory, and newer ones are removing TorchScript.
CAN_SWAP_MEMORY = not isinstance(
    swap_memory := private("torch:UntypedStorage._swap_data_ptr_", optional=True), type
)
ScriptModule = private("torch._C:ScriptModule", optional=True)
script_members = private("torch._C:_jit_debug_module_iterators", optional=True)
script_method = private("torch._C:ScriptModule._get_method", optional=True)
script_method_names = private("torch._C:ScriptModule._method_names", optional=True)
TRACED_MODULE = "_actual_script_module"  # Where the result of torch.jit.trace keeps its tensors.


def is_in_function() -> bool:
    """Whether a `Function.forward` is running. In inference mode there is no telling: False."""
    return not (is_outside_function() or torch.is_inference_mode_enabled())
