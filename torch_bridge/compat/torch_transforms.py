"""The private APIs behind `torch.func`."""

from torch_bridge.compat import private

add_batch_dim = private("torch._C._functorch:_add_batch_dim")
attention_in_steps = private("torch:_scaled_dot_product_attention_math")
batch_dim = private("torch._C._functorch:maybe_get_bdim")
custom_function_call = private("torch._functorch.autograd_function:custom_function_call")
dispatch = private("torch._functorch.pyfunctorch:dispatch_functorch")
is_batched = private("torch._C._functorch:is_batchedtensor")
is_batched_by_autograd = private("torch._C._functorch:is_legacy_batchedtensor")
is_tracked = private("torch._C._functorch:is_gradtrackingtensor")
is_wrapper = private("torch._C._functorch:is_functorch_wrapped_tensor")
level_of = private("torch._C._functorch:maybe_get_level")
lstm_layer = private("torch._decomp.decompositions:one_layer_lstm")
no_transforms = private("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
recurrent_layers = private("torch._decomp.decompositions:_rnn_helper")
recurrent_weights = private("torch._decomp.decompositions:gather_params")
unwrap_if_dead = private("torch._C._functorch:unwrap_if_dead")
unwrapped = private("torch._C._functorch:get_unwrapped")
wrap_for_grad = private("torch._C._functorch:_wrap_for_grad")
