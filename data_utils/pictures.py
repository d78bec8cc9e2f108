"""Picture files, opened as a viewer shows them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image, ImageOps

from data_utils.errors import RowError, first_line

SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as picture:
            yield picture
    except FileNotFoundError:
        raise RowError(f"no picture at {path}. Mend the path, or set --image_folder.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise RowError(f"cannot read the picture {path} ({first_line(error)}). Replace it.") from None


def picture_size(path: Path) -> tuple[int, int]:
    """Upright width and height."""
    with _opened(path) as picture:
        sideways = picture.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS
        return picture.size[::-1] if sideways else picture.size


def load_picture(path: Path) -> Image.Image:
    """Upright RGB, with transparent parts on white."""
    with _opened(path) as stored:
        picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith("I;16"):  # convert() would clip at 255 instead of scaling
            picture = picture.convert("I").point(lambda value: value / 257).convert("L")
        if picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        return picture.convert("RGB")


def bounded_size(size: tuple[int, int], longest_edge: int) -> tuple[int, int]:
    scale = min(1.0, longest_edge / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
