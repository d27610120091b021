"""A wrapped U-Net inside a diffusers pipeline."""

import diffusers
import numpy as np
import torch

from torch_bridge import JittableModule


def test_a_pipeline_runs_its_wrapped_unet_through_one_program():
    unet = diffusers.UNet2DModel(
        sample_size=8, block_out_channels=(8,), layers_per_block=1, norm_num_groups=4,
        down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",),
    )  # fmt: skip
    pipeline = diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler())

    def draw():
        generator = torch.Generator().manual_seed(0)
        return pipeline(generator=generator, num_inference_steps=4, output_type="np").images

    want = draw()
    pipeline.unet = JittableModule(pipeline.unet)
    np.testing.assert_allclose(draw(), want, atol=1e-3)
    assert pipeline.unet.stats.compiles == 1
