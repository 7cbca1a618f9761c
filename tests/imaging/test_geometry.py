import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from hgr_lightning.imaging.geometry import Letterbox
from hgr_lightning.imaging.masks import resize_mask
from hgr_lightning.models.layers import one_hot

sizes = st.tuples(st.integers(1, 300), st.integers(1, 300))
canvases = st.tuples(st.integers(32, 128), st.integers(32, 128))


@given(sizes, canvases)
def test_inverse_is_upsampling_then_cropping_then_resizing(image_size, canvas):
    box, logits = Letterbox(image_size, canvas), torch.randn(3, 9, 7, generator=torch.Generator().manual_seed(0))
    on_canvas = functional.interpolate(logits[None], canvas, mode="bilinear", align_corners=True)
    expected = functional.interpolate(on_canvas[(..., *box.window)], image_size, mode="bilinear")[0]
    torch.testing.assert_close(torch.cat(list(box.iter_logit_chunks(logits)), 1), expected, atol=1e-3, rtol=0)


@given(st.integers(1, 40), st.integers(1, 40))
def test_letterbox_and_inverse_round_trip(height, width):
    mask = np.random.default_rng(0).integers(0, 4, (height, width), dtype=np.uint8)
    box = Letterbox(mask.shape, (200, 160))
    assert np.array_equal(box.restore_mask(one_hot(torch.from_numpy(box.transform_mask(mask))[None], 4)[0]), mask)


def test_large_mask_is_restored_in_contiguous_chunks():
    mask = np.kron(np.random.default_rng(0).integers(0, 4, (5, 4)), np.ones((300, 300))).astype(np.uint8)
    box = Letterbox(mask.shape, (100, 100))
    logits = one_hot(torch.from_numpy(box.transform_mask(mask))[None], 4)[0]
    assert len(list(box.iter_logit_chunks(logits))) > 3
    assert (box.restore_mask(logits).numpy() == mask).mean() > 0.999


def test_padding_is_black_in_images_and_ignored_in_masks():
    box = Letterbox((10, 5), (40, 40))
    assert box.transform_image(np.full((10, 5, 3), 9, np.uint8))[0, :, 0].tolist() == [0] * 10 + [9] * 20 + [0] * 10
    assert box.transform_mask(np.ones((10, 5), np.uint8))[0].tolist() == [255] * 10 + [1] * 20 + [255] * 10


def test_resizing_does_not_shift_mask():
    assert resize_mask(np.arange(9, dtype=np.uint8)[None], (1, 3)).tolist() == [[1, 4, 7]]
