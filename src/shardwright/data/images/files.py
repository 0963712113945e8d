"""An image's file, from whatever a row has for it, and its pixels."""

import base64
import binascii
import http.client
import io
import math
import os
import re
import urllib.request
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import PIL.Image

from shardwright.errors import ShardwrightError, brief
from shardwright.families.internals import load_image

MOST_PIXELS = 80_000_000
MOST_BYTES = 1 << 28
FETCH_SECONDS = 30
# Not EPS or WMF, which Pillow has another program draw.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")


def located(value: Any, folder: Path, fetch: bool) -> Path | bytes:
    """Returns an image's path or its file's bytes. A relative path is from `folder`."""
    while isinstance(value, Mapping):  # Parquet's, OpenAI's and Anthropic's
        value = next((value[key] for key in ("bytes", "data", "path", "url") if value.get(key)), None)
    if isinstance(value, PIL.Image.Image):
        load_image(value).save(written := io.BytesIO(), "PNG", compress_level=1)
        return written.getvalue()
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str | Path) or not (text := str(value).strip()):
        raise ShardwrightError(f"an image is {value!r:.40}; give its path, its bytes or a data: URL")
    if re.match("https?://", text, re.IGNORECASE):
        return _fetched(text, fetch)
    if text.startswith("data:") or (len(text) > 64 and re.fullmatch(r"(iVBOR|/9j/|UklGR|R0lGO)[\w+/=\s]+", text)):
        try:
            return base64.b64decode(text.rpartition(",")[2])
        except (binascii.Error, ValueError) as error:
            raise ShardwrightError(f"an image is not valid base64 ({brief(error)}); mend the row") from None
    return folder.absolute() / os.path.expanduser(text.removeprefix("file://"))


def _fetched(url: str, is_allowed: bool) -> bytes:
    if not is_allowed:
        raise ShardwrightError(f"an image is the URL {url:.100}; download it and give its path, or pass --fetch-images")
    try:
        with urllib.request.urlopen(url, timeout=FETCH_SECONDS) as response:
            return response.read(MOST_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ShardwrightError(f"the image {url:.100} cannot be fetched ({brief(error)}); mend the row") from None


def contents(source: Path | bytes) -> bytes:
    """Returns the bytes of an image's file."""
    if isinstance(source, bytes):
        return source
    try:
        if not source.is_file() or source.stat().st_size > MOST_BYTES:
            raise ShardwrightError(
                f"the image {source} is not a file of up to {MOST_BYTES >> 20} MiB; a relative path is from the data "
                "file's folder"
            )
        return source.read_bytes()
    except (OSError, ValueError) as error:
        raise ShardwrightError(f"the image {source!s:.200} cannot be read ({brief(error)}); mend the row") from None


def decoded(data: bytes, name: str, max_pixels: int | None) -> PIL.Image.Image:
    """Returns an image upright and in RGB, as transformers reads it, and scaled down to `max_pixels`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            PIL.Image.init()
            image = PIL.Image.open(io.BytesIO(data), formats=[x for x in FORMATS if x in PIL.Image.OPEN])
            if image.width * image.height > MOST_PIXELS:
                raise PIL.Image.DecompressionBombError
            made = load_image(image)
    except PIL.Image.DecompressionBombError:
        raise ShardwrightError(f"{name} has more than {MOST_PIXELS:,} pixels; scale it down first") from None
    except PIL.UnidentifiedImageError:
        raise ShardwrightError(f"{name} is not a picture in {', '.join(FORMATS[:6])}; replace it") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise ShardwrightError(f"{name} is broken ({brief(error)}); replace it") from None
    if (scale := math.sqrt((max_pixels or math.inf) / (made.width * made.height))) >= 1:
        return made
    size = max(1, int(made.width * scale)), max(1, int(made.height * scale))
    return made.resize(size, PIL.Image.Resampling.BICUBIC)
