"""One row, peer or setting that fails is reported, and the run goes on."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

TRACEBACKS: dict[str, str] = {}


@contextmanager
def reported(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        TRACEBACKS[name] = traceback.format_exc()
        print(f"{name:5} FAILED {type(error).__name__}: {' '.join(str(error).split())[:300]}")
