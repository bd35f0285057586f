"""Every image reads as a viewer shows it."""

import numpy as np
import pytest
from PIL import ExifTags, Image

import mpi
from mpi.data.images import image_size, read_image
from mpi.errors import InputError

PICTURE = np.zeros((24, 32, 3), np.uint8)
PICTURE[:8, :16], PICTURE[16:, 16:] = (200, 30, 30), (30, 30, 200)
RGB = Image.fromarray(PICTURE)
GREY = np.asarray(RGB.convert("L"))


@pytest.mark.parametrize(
    ("name", "image", "shown"),
    [
        ("grey.png", RGB.convert("L"), GREY[..., None]),
        ("palette.png", RGB.quantize(4), PICTURE),
        ("opaque.png", RGB.convert("RGBA"), PICTURE),
        ("clear.png", Image.new("RGBA", RGB.size), 255),
        ("cmyk.tif", RGB.convert("CMYK"), PICTURE),
        ("cmyk.jpg", RGB.convert("CMYK"), PICTURE),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257), GREY[..., None]),
        ("deep.tif", Image.fromarray(GREY.astype(">u2") * np.array(257, ">u2")), GREY[..., None]),
        ("float.tif", Image.fromarray(GREY.astype(np.float32) / 255), GREY[..., None]),
    ],
)
def test_modes(tmp_path, name, image, shown):
    image.save(tmp_path / name)
    for source in (tmp_path / name, image):
        assert np.abs(np.asarray(read_image(source), int) - shown).max() <= 2


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize(("tag", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_turns(tmp_path, suffix, tag, turns):
    exif, path = Image.Exif(), tmp_path / f"turned.{suffix}"
    exif[ExifTags.Base.Orientation] = tag
    Image.fromarray(np.rot90(GREY, turns)).save(path, exif=exif, lossless=True)
    assert image_size(path) == RGB.size
    assert np.abs(np.asarray(read_image(path), int)[..., 0] - GREY).max() <= 2


def test_arrays():
    assert np.array_equal(read_image(PICTURE / 255), PICTURE)
    assert np.array_equal(read_image(GREY.astype(np.uint16) * 257), read_image(GREY))
    for wrong in (PICTURE.transpose(2, 0, 1), PICTURE.astype(float), PICTURE[:0]):
        with pytest.raises(ValueError, match="image array is"):
            read_image(wrong)


@pytest.mark.parametrize("size", [(1, 1), (64, 64), (7350, 150)])
def test_any_shape_gives_boxes_inside_the_image(nano, size):
    boxes, _, _ = mpi.detect(nano, Image.new("RGB", size, "red"), ["vehicle"], threshold=0)
    assert ((boxes >= 0) & (boxes <= boxes.new_tensor(size * 2))).all()
    assert len(boxes) or size == (1, 1)


@pytest.mark.parametrize("side", [23_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    (tmp_path / "huge.pgm").write_bytes(b"P5 %d %d 255 " % (side, side))
    with pytest.raises(InputError, match="huge.pgm .*limit of 500000000 pixels"):
        read_image(tmp_path / "huge.pgm")


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_pillows_own_limit_is_left_as_it_is(tmp_path, suffix, recwarn):
    assert Image.MAX_IMAGE_PIXELS == 1024**3 // 12  # its default, though mpi is imported
    Image.new("1", (14_000, 13_000)).save(path := tmp_path / f"large.{suffix}")
    assert read_image(path).size == (14_000, 13_000) and not recwarn.list
    assert Image.MAX_IMAGE_PIXELS == 1024**3 // 12
