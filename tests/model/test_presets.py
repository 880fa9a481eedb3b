import pytest
from torch.testing import assert_close

import occamnets
from tests.helpers import images


@pytest.mark.parametrize(
    ("build", "millions"),
    [
        (occamnets.occam_resnet18, 7.9),
        (lambda: occamnets.occam_resnet18(width=58), 11.4),
        (occamnets.occam_efficientnet_b2, 9.0),
        (occamnets.occam_mobilenet_v3, 5.5),
    ],
)
def test_parameter_counts_are_the_authors(build, millions):
    assert round(sum(p.numel() for p in build().parameters()) / 1e6, 1) == millions


@pytest.mark.parametrize(
    ("build", "channels"),
    [
        (lambda n: occamnets.occam_resnet18(n, width=58), [58, 116, 232, 464]),
        (occamnets.occam_efficientnet_b2, [24, 72, 168, 1120]),
        (occamnets.occam_mobilenet_v3, [16, 40, 104, 912]),
    ],
)
def test_exits_read_the_papers_channels_and_load_from_the_folder(build, channels, tmp_path):
    model = build(9).eval()
    assert [head.conv1.in_channels for head in model.exits] == channels
    occamnets.save(model, tmp_path)
    assert_close(occamnets.load(tmp_path)(images(2, 64)), model(images(2, 64)))


def test_the_small_image_stem_keeps_the_resolution():
    output = occamnets.occam_resnet18(9, small_images=True)(images(2, 64))
    assert [output.cam(j).shape[2] for j in range(4)] == [64, 32, 16, 8]
