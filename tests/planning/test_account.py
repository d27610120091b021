"""Reading the compilers' texts and errors. The samples are small, and in their forms."""

import dataclasses
from unittest import mock

import jax
import pytest

from torch_bridge.planning.account import account_of, read_estimate, read_refusal
from torch_bridge.planning.chips import CHIPS, GIB


def cycles(count):
    return f'backend_config={{"window_config":{{"estimated_cycles":"{count}"}}}}'


def costs(kind, **microseconds):
    entries = (
        f'{{"exec_time_us":{t},"compute_time_us":1,"name":"{n}"}}' for n, t in microseconds.items()
    )
    return f'backend_config={{"kind":"{kind}","reification_cost":[{",".join(entries)}]}}'


TPU = f"""HloModule jit_program, is_scheduled=true

%fused (p: bf16[8]) -> bf16[8] {{
  ROOT %inner = bf16[8]{{0}} fusion(%p), kind=kLoop, calls=%other, {cycles(10**6)}
}}

%body.1 (s: (s32[], bf16[8])) -> (s32[], bf16[8]) {{
  %own = (f32[8]{{0}}, f32[8]{{0}}) custom-call(%x), custom_call_target="tpu_custom_call", notes={{
"about":"a kernel, over several lines"
}}, metadata={{}}
  %fusion.2 = bf16[8]{{0:T(256)(2,1)}} fusion(%x), kind=kOutput, calls=%fused, {cycles(100)}
}}

%condition.1 (s: (s32[], bf16[8])) -> pred[] {{
  %limit = s32[]{{:T(128)}} constant(32)
  ROOT %less = pred[]{{:T(512)}} compare(%i, %limit), direction=LT
}}

%cheap (p: bf16[8]) -> bf16[8] {{
  ROOT %copy = bf16[8]{{0}} copy(%p), {cycles(1)}
}}

%dear (p: bf16[8]) -> bf16[8] {{
  ROOT %fusion.3 = bf16[8]{{0}} fusion(%p), kind=kLoop, calls=%fused, {cycles(50)}
}}

ENTRY %main (x: bf16[8]) -> bf16[8] {{
  %gather = bf16[64]{{0}} all-gather(%x), dimensions={{0}}
  %fusion.1 = bf16[8]{{0}} fusion(%x), kind=kLoop, calls=%fused, {cycles(750)}
  %loop = (s32[], /*index=1*/bf16[8]{{0}}) while(%t), condition=%condition.1, body=%body.1
  %buffer = bf16[8]{{0}} custom-call(), custom_call_target="AllocateBuffer"
  ROOT %choice = bf16[8]{{0}} conditional(%i, %x, %x), branch_computations={{%cheap, %dear}}
}}
"""
GPU = f"""%body (s: (s64[])) -> (s64[]) {{
  %product = f32[8]{{0}} fusion(%x), kind=kCustom, {costs("__triton_nested_gemm_fusion", a=90, sol=4)}
}}

%condition (s: (s64[])) -> pred[] {{
  ROOT %going = pred[] fusion(%s), kind=kLoop, calls=%any
}}

%plain (a: bf16[8]) -> bf16[] {{
  %a = bf16[8]{{0}} parameter(0)
  %dot.1 = f32[] dot(%a, %a), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}
  ROOT %rounded = bf16[] convert(%dot.1)
}}

%mixed (b: bf16[8]) -> f32[] {{
  %b = bf16[8]{{0}} parameter(0)
  ROOT %dot.2 = f32[] dot(%b, %b), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}
}}

ENTRY %main (x: f32[8]) -> f32[8] {{
  %priced = bf16[] fusion(%y), kind=kCustom, calls=%plain, {costs("gemm", sol=100)}
  %unpriced = f32[] fusion(%y), kind=kCustom, calls=%mixed, {costs("gemm", sol=4000)}
  %softmax = f32[8]{{0}} fusion(%x), kind=kCustom, {costs("__triton", a="2.5e+03", b=30, sol=0.01)}
  %five = (s64[]) while(%t), condition=%condition, body=%body, backend_config={{"known_trip_count":{{"n":"5"}}}}
  %some = (s64[]) while(%t), condition=%condition, body=%body
  %own = f32[8]{{0}} custom-call(%x), custom_call_target="__gpu$xla.gpu.triton", {costs("", sol=1)}
}}
"""  # noqa: E501


def test_a_tpus_cycles_count_for_each_round_and_the_longest_branch():
    seconds, left_out = read_estimate(TPU, hertz=1000)
    assert seconds == pytest.approx((750 + 32 * 100 + 50) / 1000)
    assert left_out == {"kernels": 1, "exchanges between chips": 1}


def test_a_gpus_cost_models():
    seconds, left_out = read_estimate(GPU, hertz=1)
    assert seconds == pytest.approx((100 + 30 + 5 * 4 + 4) / 1e6)
    assert left_out == {
        "kernels": 1,
        "loops, after their first round": 1,
        "products in float16 or in mixed types": 1,
    }


def test_no_estimate_is_not_zero():
    assert read_estimate(jax.jit(abs).lower(1.0).compile().as_text(), 1).seconds is None


USED = "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 20.50G of 15.75G hbm."


@pytest.mark.parametrize(
    ("message", "gib"),
    [
        (USED, 18.5),
        (
            f"{USED}\n\nTotal hbm usage >= 20.75G:\n    program  20.00G\n    arguments  512.00M\n",
            20,
        ),
        (f"{USED}\n\nTotal hbm usage >= 20.75G:\n    program  20.50G\n    arguments  0B\n", 20.5),
        ("TPU TensorCore Hbm usage: 99.00G, SparseCore Hbm usage 0B, exceeding available", 97),
        ("memory required for HLO temporaries (1.50T) exceeds available HBM (15.75G)", 1536),
        (f"Allocation (size={20 * GIB}) would exceed memory (size=1) :: [space=hbm, size", 20),
    ],
)
def test_a_refusal_gives_the_scratch(message, gib):
    account = read_refusal(message, state=2 * GIB)
    assert account.scratch == gib * GIB and account.refusal == message.splitlines()[0]


def test_other_errors_are_no_lack_of_memory():
    lowered = mock.Mock()
    lowered.compile.side_effect = RuntimeError(USED.replace("hbm", "vmem"))
    with pytest.raises(RuntimeError, match="vmem"):
        account_of(lowered, CHIPS["h100"], {})


def test_a_failing_cost_model_costs_only_the_estimate():
    chip = dataclasses.replace(CHIPS["h100"], estimating={"no_such_option": True})
    account = account_of(jax.jit(abs).lower(jax.ShapeDtypeStruct((8,), "float32")), chip, {})
    assert (account.arguments, account.results, account.estimate.seconds) == (32, 32, None)
