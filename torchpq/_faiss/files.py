"""Opens what ``faiss.write_index`` and ``faiss.write_index_binary`` wrote."""

import os
from typing import Any

from torchpq._faiss.bindings import library


def read_file(path: str | os.PathLike[str]) -> Any:
    faiss, shown = library(), repr(os.fspath(path))
    with open(path, "rb") as file:
        start, has_run_out = file.peek(24)[:24], False

        def read(count: int) -> bytes:
            nonlocal has_run_out
            data = file.read(count)
            has_run_out |= len(data) < count
            return data

        # Every file starts with four letters that name its class. Binary classes share two.
        read_index = faiss.read_index_binary if start.startswith(b"IB") else faiss.read_index
        flags = faiss.IO_FLAG_READ_ONLY | faiss.IO_FLAG_SKIP_PRECOMPUTE_TABLE
        try:
            return read_index(faiss.PyCallbackIOReader(read), flags)
        except (RuntimeError, MemoryError) as error:
            if has_run_out:
                problem = "is cut short" if start else "is empty"
            elif file.tell() == 4:
                problem = f"is no index that Faiss {faiss.__version__} knows: it starts {start!r}"
            else:
                problem = f"cannot be read by Faiss {faiss.__version__}: {error}"
            raise ValueError(f"the file {shown} {problem}") from error
