"""Progress bars for long work."""

import sys
from collections.abc import Iterable

from tqdm import tqdm


def tracked(steps: range, label: str, progress: bool | None) -> Iterable[int]:
    """``steps`` behind a bar. ``progress=None`` shows one on a terminal, after a second."""
    if progress:
        return tqdm(steps, label)
    if progress is None and len(steps) > 1 and sys.stderr is not None and sys.stderr.isatty():
        return tqdm(steps, label, leave=False, delay=1)
    return steps
