import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torch.utils.data import DataLoader

from occamnets.data.dataset import ImageFiles
from occamnets.data.images import check_header, find_images, open_image
from occamnets.data.preprocessing import Preprocessing
from tests.helpers import write_photo

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
RGB = Image.fromarray(GREY).convert("RGB")


def rotated_by_exif(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    RGB.rotate(90, expand=True).save(path, "PNG", exif=exif)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: RGB.save(path, "PNG"),
        lambda path: RGB.convert("L").save(path, "PNG"),
        lambda path: RGB.convert("LA").save(path, "PNG"),
        lambda path: RGB.convert("RGBA").save(path, "PNG"),
        lambda path: RGB.quantize().save(path, "PNG"),
        lambda path: RGB.quantize().save(path, "PNG", transparency=bytes([255, 254])),
        lambda path: RGB.convert("CMYK").save(path, "TIFF"),
        lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path, "PNG"),
        lambda path: Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2")).save(
            path, "TIFF"
        ),
        rotated_by_exif,
    ],
    ids=[
        "rgb",
        "grey",
        "grey-alpha",
        "rgba",
        "palette",
        "palette-alpha",
        "cmyk",
        "16-bit",
        "16-bit-tiff",
        "exif",
    ],
)
def test_every_encoding_gives_the_same_pixels_whatever_the_extension(write, tmp_path):
    write(tmp_path / "photo.JPG")
    assert np.array_equal(open_image(tmp_path / "photo.JPG"), RGB)


@pytest.mark.parametrize("keep", [0, 10, 2000])
def test_an_unreadable_image_is_named(keep, tmp_path):
    path = write_photo(tmp_path / "broken.png", (9, 9, 9))
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match=r"broken\.png.*Replace or remove it"):
        open_image(path)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_workers_error_is_the_same_one_line(tmp_path):
    (tmp_path / "broken.png").write_text("no")
    loader = DataLoader(ImageFiles([tmp_path / "broken.png"], Preprocessing(8)), num_workers=1)
    with pytest.raises(ValueError, match=r"^Cannot read the image .*broken\.png.* remove it\.$"):
        list(loader)


@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side, tmp_path):
    (tmp_path / "huge.pgm").write_text(f"P5 {side} {side} 255\n")
    with pytest.raises(ValueError, match=r"huge\.pgm: it has more than 80,000,000 pixels"):
        check_header(tmp_path / "huge.pgm")


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pixels_of_unknown_range_are_refused(dtype, tmp_path):
    Image.fromarray(GREY.astype(dtype)).save(tmp_path / "scan.tif")
    with pytest.raises(ValueError, match=r"scan\.tif: its 32-bit pixels"):
        check_header(tmp_path / "scan.tif")


def test_find_images(tmp_path):
    paths = [write_photo(tmp_path / name, (0, 0, 0)) for name in ("a/deep/1.PNG", "b.dat")]
    assert find_images([tmp_path / "a", tmp_path / "b.dat"]) == paths
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="empty holds no images"):
        find_images([tmp_path / "empty"])
    with pytest.raises(FileNotFoundError, match="gone does not exist"):
        find_images([tmp_path / "gone"])


def test_preprocessing_takes_the_centre_and_normalises():
    image = Image.new("RGB", (100, 40), (255, 0, 0))
    image.paste((0, 255, 51), (30, 0, 70, 40))
    expected = torch.tensor([-1, 1, -0.6])[:, None, None].expand(3, 8, 8)
    assert_close(Preprocessing(8, [0.5] * 3, [0.5] * 3, crop_share=0.5)(image), expected)
