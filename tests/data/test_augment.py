import numpy as np
import pytest
import torch
from PIL import Image

from occamnets.data.preprocessing import Preprocessing, shift_and_mirror


def test_a_shifted_image_is_a_crop_of_the_reflected_one_or_its_mirror():
    image = np.arange(2 * 5 * 6, dtype=np.float32).reshape(2, 5, 6)
    padded = np.pad(image, ((0, 0), (2, 2), (2, 2)), mode="reflect")
    crops = [padded[:, top : top + 5, left : left + 6] for top in range(5) for left in range(5)]
    possible = {each.tobytes() for crop in crops for each in (crop, crop[..., ::-1])}
    shifted = shift_and_mirror(torch.from_numpy(image).expand(800, -1, -1, -1), padding=2)
    assert {each.numpy().tobytes() for each in shifted} == possible


@pytest.mark.parametrize(
    ("kind", "area", "ratio"),
    [("crop", 0.7, 3 / 4), ("wide_crop", 0.7, 1), ("imagenet_crop", 0.08, 3 / 4)],
)
def test_crops_keep_to_their_range_of_area_and_shape(kind, area, ratio, monkeypatch):
    boxes = []
    monkeypatch.setattr(
        Preprocessing, "_tensor", lambda _, image, box: boxes.append(box) or torch.zeros(3, 1, 1)
    )
    for _ in range(400):
        Preprocessing(8).augmented(Image.new("RGB", (400, 400)), kind)
    left, top, right, bottom = np.array(boxes).T
    widths, heights = right - left, bottom - top
    assert (widths * heights).min() / 400**2 == pytest.approx(area, abs=0.02)
    assert (widths / heights).min() == pytest.approx(ratio, abs=0.02)
