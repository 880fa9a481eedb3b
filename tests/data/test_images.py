import struct

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.testing import assert_close

from occamnets.data.images import (
    check_images_open,
    fault_of,
    find_images,
    open_image,
    warn_of_copies,
)
from occamnets.data.preprocessing import TIMM_FITS, Preprocessing
from occamnets.data.samples import Sample
from tests.helpers import write_photo

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
RGB = Image.fromarray(GREY).convert("RGB")


def rotated_by_exif(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    RGB.rotate(90, expand=True).save(path, "PNG", exif=exif)


def with_a_mistyped_exif_tag(path):
    """The orientation, and a resolution that is text."""
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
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
        with_a_mistyped_exif_tag,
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
        "mistyped-exif",
    ],
)
def test_every_encoding_gives_the_same_pixels_whatever_the_extension(write, tmp_path):
    write(tmp_path / "photo.JPG")
    assert np.array_equal(Preprocessing(8).prepared(open_image(tmp_path / "photo.JPG")), RGB)


@pytest.mark.parametrize("keep", [0, 10, 2000])
def test_an_unreadable_image_is_named(keep, tmp_path):
    path = write_photo(tmp_path / "broken.png", (9, 9, 9))
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match=r"broken\.png.*Replace or remove it"):
        open_image(path)


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("jpg", {}),
        ("jpg", {"progressive": True}),
        *((s, {}) for s in ("png", "webp", "bmp", "gif")),
    ],
)
def test_the_check_finds_a_file_that_is_cut_short(suffix, options, tmp_path):
    path = tmp_path / f"photo.{suffix}"
    open_image(write_photo(tmp_path / "whole.png", (99, 99, 99))).save(path, **options)
    assert fault_of(path) is None
    path.write_bytes(path.read_bytes()[:-40])
    assert fault_of(path)


def test_bad_files_are_all_listed_or_all_skipped(tmp_path):
    paths = [write_photo(tmp_path / f"{i}.png", (0, 0, 0)) for i in range(70)]
    paths[1].write_text("<html>")
    paths[69].unlink()
    listed = r"2 .*\n.*/1\.png: not an image file\n.*/69\.png: No such file"
    with pytest.raises(ValueError, match=rf"{listed}.*\n.*--skip-bad-files"):
        check_images_open(paths, skip_bad_files=False)
    with pytest.warns(UserWarning, match=listed):
        assert check_images_open(paths, skip_bad_files=True) == [paths[0], *paths[2:69]]
    with pytest.raises(ValueError, match="Replace them"):
        check_images_open(paths[69:], skip_bad_files=True)


def test_copies_are_known_by_their_content(tmp_path):
    # All of one size, and with the same end.
    for name, start in {"a": b"1", "b": b"2", "copy": b"1"}.items():
        (tmp_path / name).write_bytes(start + bytes(999))
    a, b, copy = (Sample(tmp_path / name, "cat") for name in ("a", "b", "copy"))
    warn_of_copies({"train": [a, copy], "test": [b]}, "test")
    with pytest.warns(UserWarning, match=r"^1 image.* both train and test, .*/a = .*/copy"):
        warn_of_copies({"train": [a, b], "test": [copy]}, "test")
    for twin in (a, copy):
        with pytest.warns(UserWarning, match=r"^1 image.* more than one label.*'cat' and 'dog'"):
            warn_of_copies({"train": [a, b, twin._replace(label="dog")]}, "val")


@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side, tmp_path):
    (tmp_path / "huge.pgm").write_text(f"P5 {side} {side} 255\n")
    with pytest.raises(ValueError, match=r"huge\.pgm: it has more than 80,000,000 pixels"):
        open_image(tmp_path / "huge.pgm")


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pixels_of_unknown_range_are_refused(dtype, tmp_path):
    Image.fromarray(GREY.astype(dtype)).save(tmp_path / "scan.tif")
    with pytest.raises(ValueError, match=r"scan\.tif: its 32-bit pixels"):
        open_image(tmp_path / "scan.tif")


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


def saved(folder, *images):
    for i, image in enumerate(images):
        image.save(folder / f"{i}.png")
    return [folder / f"{i}.png" for i in range(len(images))]


@pytest.mark.parametrize("mode", TIMM_FITS)
def test_each_of_timms_crop_modes(mode):
    image = Image.radial_gradient("L").resize((120, 60)).convert("RGB")
    theirs = timm.data.create_transform(32, crop_pct=0.8, crop_mode=mode, interpolation="bicubic")
    ours = Preprocessing(32, crop_share=0.8, interpolation="bicubic", fit=TIMM_FITS[mode])
    assert_close(ours(image), theirs(image), atol=0.05, rtol=0)


@pytest.mark.parametrize("fit", ["pad", "squash"])
def test_the_ends_of_an_oblong_image(fit, tmp_path):
    image = Image.new("RGB", (160, 32))
    image.paste("red", (0, 0, 40, 32))
    plain, paths = Preprocessing(16, [0] * 3, [1] * 3), saved(tmp_path, image)
    with pytest.warns(UserWarning, match="leaves out 80%.*--fit pad or --fit squash"):
        assert not plain.suited_to(paths)(image).any()
    assert not plain.suited_to(paths, "crop")(image).any()
    whole = plain.suited_to(paths, fit)
    assert whole(image)[:, 8, 0].tolist() == [1, 0, 0]
    assert whole(image)[0, 0, 0] == (fit == "squash")
    assert all(whole.augmented(image).max() > 0.4 for _ in range(10))
    assert whole(Image.new("L", (5000, 1))).shape == (3, 16, 16)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
def test_a_drawing_on_a_transparent_ground(mode, ink, ground, tmp_path):
    drawing = Image.new("RGBA", (8, 8), (ink, ink, ink, 0))
    drawing.putpixel((2, 2), (ink, ink, ink, 255))
    paths = saved(tmp_path, drawing.quantize() if mode == "P" else drawing.convert(mode))
    seen = Preprocessing(8).suited_to(paths).prepared(open_image(paths[0]))
    assert (seen.getpixel((2, 2)), seen.getpixel((0, 0))) == ((ink,) * 3, (ground,) * 3)
    as_released = Preprocessing(8).prepared(open_image(paths[0]))
    assert as_released.getpixel((0, 0)) == (ink,) * 3


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_16_bit_files_share_the_scale_of_the_bits_that_they_use(bits, tmp_path):
    levels = [2**bits - 1, 2**bits // 5]
    paths = saved(tmp_path, *(Image.fromarray(np.full((8, 8), v, np.uint16)) for v in levels))
    suited = Preprocessing(8).suited_to(paths)
    assert [suited.prepared(open_image(p)).getpixel((0, 0))[0] for p in paths] == [255, 51]


@pytest.mark.parametrize(
    ("white_level", "pixel", "message"), [(65535, 16, "nearly black"), (1023, 255, "clipped")]
)
def test_a_16_bit_image_of_another_range(white_level, pixel, message):
    scan = Image.fromarray(np.full((8, 8), 4000, np.uint16))
    with pytest.warns(UserWarning, match=message):
        seen = Preprocessing(8, white_level=white_level).prepared(scan)
    assert seen.getpixel((0, 0))[0] == pixel
