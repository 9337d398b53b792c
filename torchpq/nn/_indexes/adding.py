"""``add``: claims the ids, encodes every row, and only then changes the index."""

import torch
from torch import Tensor

from torchpq._arguments import Array, as_array, as_ids, dtype_of
from torchpq._inputs import chunk_at, chunk_starts, rows_to_encode
from torchpq.nn._indexes.ids import new_ids, range_of_new
from torchpq.nn._indexes.index import Index
from torchpq.nn._indexes.storage.direct import appended_directly
from torchpq.nn._indexes.storage.lists import share_of, stably_sorted


class Adding(Index):
    def _rows_for(self, x: Tensor, first_row: int) -> tuple[Tensor, dict[str, Tensor]]:
        """The int32 lists of a chunk ``x [N, ...]``, and its entries of each column but the ids."""
        raise NotImplementedError

    @torch.jit.export
    def add(
        self,
        x: Array,
        ids: Array | None = None,
        replace: bool = False,
        progress: bool | None = None,
        fields: dict[str, Array] | None = None,
    ) -> Tensor:
        """Stores ``x [..., dim]``, a tensor or a NumPy array on any device, and returns its ids.

        ``ids`` are distinct and at least 0. One that is present raises, or with ``replace`` gets
        its new vector. Automatic ids start above the largest so far. ``fields`` has a value of each
        field for each vector, or one for all. A failed call changes nothing. ``progress`` is
        ``True`` or ``False``, or ``None`` for a bar on a terminal after a second.
        """
        if not torch.jit.is_scripting():
            if torch.compiler.is_dynamo_compiling():
                return torch.compiler.disable(Adding.add)(self, x, ids, replace, progress, fields)
            x = as_array("x", x)
        self._check_intact()
        shape = list(x.shape)
        self._check_input("x", shape, dtype_of(x))
        given, stale, largest = self._claim(ids, shape[:-1], replace)
        values: dict[str, Tensor] = {}
        if fields is not None or len(self._column_of) > 1:
            values = self._field_entries(fields, shape[:-1], True)
        lists, columns = self._encoded(x if len(shape) == 2 else x.reshape(-1, shape[-1]), progress)
        columns.update(values)
        if not torch.jit.is_scripting():  # nothing has changed so far
            return self._store_eagerly(lists, columns, shape[:-1], given, stale, largest)
        return self._store(lists, columns, shape[:-1], given, stale, largest)

    def _encoded(self, x: Array, progress: bool | None) -> tuple[Tensor, dict[str, Tensor]]:
        """``_rows_for`` all of ``x [N, ...]``, a chunk at a time."""
        count, device = x.shape[0], self._device()
        step = 8 if count <= 8 else rows_to_encode(x, self._storage.row_bytes, device)
        if isinstance(x, Tensor) and count <= min(step, 4096) and progress is None:
            is_ready = x.device == device and not x.requires_grad
            return self._rows_for(x if is_ready else x.detach().to(device), 0)
        # Results that stayed apart would pin the heap between one chunk's memory and the next's.
        whole: dict[str, Tensor] = {}
        for at in chunk_starts(x, step, "adding", progress):
            lists, columns = self._rows_for(chunk_at(x, at, step, device), at)
            is_many = count > share_of(count, lists)  # as _store widens only shares
            columns["lists"] = self._storage.narrowed(lists) if is_many else lists
            for name, part in columns.items():
                if count <= step:
                    whole[name] = part
                    continue
                if at == 0:
                    whole[name] = part.new_empty([count] + list(part.shape[1:]))  # noqa: RUF005
                whole[name][at : at + step] = part
        return whole.pop("lists"), whole

    def _add_encoded(self, columns: dict[str, Tensor], ids: Tensor, lists: Tensor | None) -> None:
        """Stores rows that were encoded elsewhere. It takes every column but the ids."""
        lists = torch.zeros_like(ids) if lists is None else lists
        with self._editing():
            shape = [len(ids)]
            self._store(lists.int(), columns, shape, *self._claim(ids, shape, False))

    def _claim(
        self, ids: Array | None, shape: list[int], replace: bool
    ) -> tuple[Tensor | None, Tensor | None, int]:
        """Checks the ids of new vectors. Returns those given, flat; any rows that they replace,
        ascending; and what the largest id so far will be."""
        count, largest = 1, self._storage.largest_id
        for size in shape:
            count *= size
        if ids is None:
            if largest > 9223372036854775807 - count:
                raise ValueError("automatic ids would overflow int64; pass ids")
            return None, None, largest + count

        given = as_ids("ids", ids, self._device())
        if list(given.shape) != shape and (given.dim() > 1 or given.numel() != count):
            raise ValueError(f"ids must have shape {shape}, one a vector, got {list(given.shape)}")
        given = given.flatten()
        if count == 0:
            return given, None, largest
        least, most = range_of_new(given)
        stale = self._stale_rows(given, replace) if least <= largest else None
        return given, stale, max(largest, most)

    def _stale_rows(self, ids: Tensor, replace: bool) -> Tensor | None:
        rows, misses = self._storage.find(ids)
        counts: list[int] = misses.tolist()
        if counts[1] == ids.numel():
            return None
        if not replace:
            raise ValueError(
                f"id {int(ids[rows >= 0].min())} is already in the index; pass replace=True to "
                "update it"
            )
        rows = stably_sorted(rows)[0]
        return rows[counts[1] :] if counts[1] > 0 else rows

    def _store_eagerly(
        self,
        lists: Tensor,
        columns: dict[str, Tensor],
        shape: list[int],
        given: Tensor | None,
        stale: Tensor | None,
        largest: int,
    ) -> Tensor:
        """``_store``, all or nothing."""
        storage, count = self._storage, lists.numel()
        if stale is None and 0 < count <= 8:
            ids = new_ids(given, storage.largest_id, count, lists)
            columns["ids"], ids = ids, ids if len(shape) == 1 else ids.view(shape)
            if appended_directly(self, storage, lists, columns, largest):
                return ids
        return self._change(self._store, lists, columns, shape, given, stale, largest)

    def _store(
        self,
        lists: Tensor,
        columns: dict[str, Tensor],
        shape: list[int],
        given: Tensor | None,
        stale: Tensor | None,
        largest: int,
    ) -> Tensor:
        """Takes what ``_encoded`` and ``_claim`` return, and returns the new ids in ``shape``."""
        storage, count, last_id = self._storage, lists.size(0), self._storage.largest_id
        if stale is not None:
            storage.delete(stale)
        step = share_of(count, lists)
        if count <= step:
            ids = new_ids(given, last_id, count, lists)
            columns["ids"] = ids
            if count > 0:
                storage.append(lists, columns)
        else:  # room for all at once, so that where a row lands does not depend on the shares
            storage.make_room(lists.bincount(minlength=storage.ends.numel()))
            for at in range(0, count, step):
                end = min(at + step, count)
                share = {name: x[at:end] for name, x in columns.items()}
                if given is None:
                    share["ids"] = new_ids(None, last_id + at, end - at, lists)
                else:
                    share["ids"] = given[at:end]
                storage.append(lists[at:end].int(), share)
                share.clear()
            columns.clear()  # nothing else holds them, and all the ids take their place
            ids = new_ids(given, last_id, count, lists)
        storage.largest_id = largest
        self._recount()
        return ids.view(shape)
