"""Progress, as plain data that can be printed as JSON."""

import base64
import dataclasses
from collections.abc import Callable
from typing import Any

from rlm_kernel.results import CellResult

Event = dict[str, Any]
OnEvent = Callable[[Event], object]


def ignore(event: Event) -> None:
    pass


def cell_event(result: CellResult) -> Event:
    images = [
        {"mime_type": image.mime_type, "data": base64.b64encode(image.data).decode()}
        for image in result.images
    ]
    return {"type": "cell", **dataclasses.asdict(result), "images": images}
