"""The screen's pixels and a screenshot's, which may be fewer."""

import io

_SMALLEST, _LARGEST = 200, 4096
_USUAL_WIDTH = 1280


class Screen:
    def __init__(self, size: tuple[int, int], screenshot_width: int | None) -> None:
        match size:
            case [int(width), int(height)] if min(size) >= _SMALLEST and max(size) <= _LARGEST:
                self.size = width, height
            case _:
                raise ValueError(f"size is (width, height), each a whole number from {_SMALLEST} to {_LARGEST}")
        shown = min(width, _USUAL_WIDTH) if screenshot_width is None else screenshot_width
        if not isinstance(shown, int) or not _SMALLEST <= shown <= width:
            raise ValueError(f"screenshot_width is a whole number from {_SMALLEST} to the screen's {width}")
        self.shown = shown, round(height * shown / width)

    def on_screen(self, x: int, y: int) -> tuple[int, int]:
        """The middle of what that pixel of a screenshot covers."""
        return _scaled(x, self.shown[0], self.size[0]), _scaled(y, self.shown[1], self.size[1])

    def on_screenshot(self, x: int, y: int) -> tuple[int, int]:
        return _scaled(x, self.size[0], self.shown[0]), _scaled(y, self.size[1], self.shown[1])

    def png(self, pixels: memoryview, region: tuple[int, int, int, int] | None = None) -> bytes:
        """A region is cut from the screen's own pixels, and enlarged to fit a screenshot."""
        from PIL import Image

        picture = Image.frombytes("RGB", self.size, pixels, "raw", "BGRX")
        if region or self.shown != self.size:
            x0, y0, x1, y1 = region or (0, 0, *self.shown)
            (width, height), (shown_width, shown_height) = self.size, self.shown
            box = (
                x0 * width / shown_width,
                y0 * height / shown_height,
                x1 * width / shown_width,
                y1 * height / shown_height,
            )
            zoom = min(shown_width / (x1 - x0), shown_height / (y1 - y0))
            fitted = max(1, round((x1 - x0) * zoom)), max(1, round((y1 - y0) * zoom))
            picture = picture.resize(fitted, Image.Resampling.BICUBIC, box)
        file = io.BytesIO()
        picture.save(file, "PNG", compress_level=1)
        return file.getvalue()


def _scaled(position: int, length: int, new_length: int) -> int:
    return (2 * position + 1) * new_length // (2 * length)
