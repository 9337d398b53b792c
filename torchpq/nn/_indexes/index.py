"""What every index does with ids and filters, and the calls that search and remove."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from torchpq._arguments import Array, as_id_set, as_ids, as_tensor, checked_int
from torchpq.nn._indexes.fields import checked_fields, column_name
from torchpq.nn._indexes.filters import Scope, scope_of
from torchpq.nn._indexes.members import attach
from torchpq.nn._indexes.storage.lists import Storage
from torchpq.nn._indexes.storage.saved import read_rows
from torchpq.nn._recording import is_capturing, is_exporting
from torchpq.nn._state.changes import Transaction
from torchpq.nn._state.format import StateReader, stored
from torchpq.nn._state.module import Module

Result = TypeVar("Result")


class Index(Module):
    __constants__ = ["_has_lists"]  # noqa: RUF012  (so that a script compiles one branch alone)
    k: int
    if TYPE_CHECKING:
        fields: Mapping[str, torch.dtype]
        _storage: Storage

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__(arguments)
        self._has_lists = "nlist" in self._SETTINGS
        attach(self, "_storage", Storage(self._settings().get("nlist", 1)))
        self._column_of = {"id": "ids"}  # for each field
        for name, dtype in self._settings().get("fields", {}).items():
            self._column_of[name] = column_name(name)
            self._storage.declare(column_name(name), dtype)
        self.ntotal = 0  # an attribute, as a saved script loses its properties

    # What a subclass defines.

    def _check_intact(self) -> None:
        """Raises if something has been done to the index that it could not refuse at the time."""
        raise NotImplementedError

    def _check_input(self, name: str, shape: list[int], dtype: torch.dtype) -> None:
        raise NotImplementedError

    def _search(self, queries: Tensor, k: int, scope: Scope | None) -> tuple[Tensor, Tensor]:
        """Scores and ids."""
        raise NotImplementedError

    # Searching.

    def forward(
        self,
        queries: Tensor,
        k: int | None = None,
        allow: Tensor | None = None,
        exclude: Tensor | None = None,
        where: dict[str, Array] | None = None,
        nprobe: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Scores and ids ``[..., k]`` of the best vectors for ``queries [..., dim]``, best first.

        With ``allow`` or ``where`` it probes further lists as needed, and fills all ``k`` slots if
        so many vectors pass. Slots left over hold id -1 and the worst score.

        Args:
            allow: The only ids that may be returned: 1-D for all queries, ``[..., A]`` padded with
                -1 for each, or a 1-D bool mask indexed by id.
            exclude: Ids that may not be returned: 1-D, or ``[..., E]`` padded with -1.
            where: Conditions on fields, such as ``{"price <=": 20.0, "shop ==": shops}``, each with
                one value for all queries or one for each.
            nprobe: The number of lists to probe, for this call alone.
        """
        # Before a GPU's first launch every call counts, so the usual arguments lead to few.
        if not torch.jit.is_scripting():
            if type(queries) is not Tensor:
                queries = self._own_tensor(queries)
            if not (k is None or isinstance(k, (int, torch.SymInt)) or torch.jit.is_tracing()):
                k = checked_int("k", k, 0)
        scope: Scope | None = None
        if not (allow is None and exclude is None and where is None and nprobe is None):
            scope = self._scope(queries, allow, exclude, where, nprobe)
        found = self._search(queries, self.k if k is None else k, scope)
        # All that can wait comes after the last launch, where a GPU's own work hides it.
        if not torch.jit.is_scripting():
            if torch.jit.is_tracing() or is_exporting():
                self._storage.note_recording(False)
            elif is_capturing(queries):
                self._storage.note_recording(True)
        return found

    def _own_tensor(self, queries: Any) -> Tensor:
        """What is no tensor has no device to be wrong."""
        tensor = as_tensor("queries", queries)
        return tensor if isinstance(queries, Tensor) else tensor.to(self._device())

    def _scope(
        self,
        queries: Tensor,
        allow: Tensor | None,
        exclude: Tensor | None,
        where: dict[str, Array] | None,
        nprobe: int | None,
    ) -> Scope:
        if self._has_lists and nprobe is not None and not torch.jit.is_tracing():
            if not torch.jit.is_scripting():
                nprobe = (
                    nprobe if torch.compiler.is_compiling() else checked_int("nprobe", nprobe, 1)
                )
            if nprobe < 1:
                raise ValueError(f"nprobe must be at least 1, got {nprobe}")
        storage = self._storage
        fields = {"id": storage.ids.rows} if where is None else self._fields(True)
        id_bound = 0
        id_map: Tensor | None = None
        # A compiler would take these for constants, and recompile after every change.
        if allow is not None and not torch.compiler.is_compiling():
            if storage.largest_id < 8 * self.ntotal:
                id_bound = storage.largest_id + 1
            if not torch.jit.is_scripting():
                # A search never builds the map, and a recording could not keep it.
                is_recording = torch.jit.is_tracing() or is_capturing(queries)
                id_map = storage.id_map if not is_recording and storage.has_map() else None
        return scope_of(queries, allow, exclude, where, nprobe, fields, id_bound, id_map)

    # Fields.

    def _fields(self, with_id: bool = False) -> dict[str, Tensor]:
        """The column of each field."""
        columns, fields = self._storage.columns(), torch.jit.annotate(dict[str, Tensor], {})
        for name, column in self._column_of.items():
            if with_id or name != "id":
                fields[name] = columns[column]
        return fields

    def _field_entries(
        self, given: dict[str, Array] | None, shape: list[int], needs_all: bool
    ) -> dict[str, Tensor]:
        """Checked and flat, under the names of their columns."""
        values = checked_fields(given, self._fields(), shape, needs_all)
        return {self._column_of[name]: x for name, x in values.items()}

    @torch.jit.export
    def get_fields(self, ids: Array) -> dict[str, Tensor]:
        """Each declared field's values, in the shape of ``ids``. Id -1 has zeros, and an absent
        one raises."""
        rows, is_padded = self._rows_and_padding(ids)
        found = {name: x.take(rows) for name, x in self._fields().items()}
        if is_padded:
            found = {name: x.masked_fill(rows < 0, 0) for name, x in found.items()}
        return found

    @torch.jit.export
    def set_fields(self, ids: Array, fields: dict[str, Array]) -> None:
        """Gives distinct ``ids`` new values of some fields: one for each id, or one for all.

        Id -1 is skipped, and an absent one raises. A failed call changes nothing.
        """
        if not torch.jit.is_scripting():
            return self._change(self._set_fields, ids, fields)
        return self._set_fields(ids, fields)

    def _set_fields(self, ids: Array, fields: dict[str, Array]) -> None:
        self._check_intact()
        rows = self._present_rows(ids)
        values = self._field_entries(fields, list(rows.shape), False)
        rows, places = rows.flatten().sort()
        repeats = rows[1:][(rows[1:] == rows[:-1]) & (rows[1:] >= 0)]
        if repeats.numel() > 0:
            raise ValueError(
                f"ids must be distinct, but {int(self._storage.ids_of(repeats)[0])} repeats; keep "
                "one value for each id"
            )
        skipped = int((rows < 0).sum())
        self._storage.write(
            rows[skipped:], {name: x[places[skipped:]] for name, x in values.items()}
        )

    # Finding.

    def _device(self) -> torch.device:
        return self._storage.ends.device

    def _rows_of(self, ids: Tensor) -> Tensor:
        """The row of each id, or -1."""
        return self._storage.find(ids)[0]

    def _present_rows(self, ids: Array) -> Tensor:
        """The row of each id, and -1 for id -1."""
        return self._rows_and_padding(ids)[0]

    def _rows_and_padding(self, ids: Array) -> tuple[Tensor, bool]:
        """Also tells whether any id may be -1."""
        wanted = as_ids("ids", ids, self._device())
        rows, misses = self._storage.find(wanted)
        counts: list[int] = misses.tolist()
        if counts[1] > 0:
            raise ValueError(
                f"id {int(wanted[(rows < 0) & (wanted != -1)][0])} is not in the index"
            )
        return rows, counts[0] > 0 or torch.jit.is_tracing()

    @property
    def ids(self) -> Tensor:
        """A copy of the ids held, in the order of the state dict's rows."""
        return self._storage.ids_of(self._storage.used_rows())

    @torch.jit.export
    def contains(self, ids: Array) -> Tensor:
        """Whether each of ``ids`` is held, as a bool tensor of their shape."""
        return self._rows_of(as_ids("ids", ids, self._device())) >= 0

    # Changing.

    def _recount(self) -> None:
        if not torch.jit.is_scripting():
            self.__dict__["ntotal"] = self._storage.count()  # past every __setattr__
        else:
            self.ntotal = self._storage.count()

    @torch.jit.export
    def remove(self, ids: Array) -> int:
        """Removes the vectors with these ids, ignoring absent ones, and returns how many went."""
        if not torch.jit.is_scripting():
            return self._change(self._remove, ids)
        return self._remove(ids)

    def _remove(self, ids: Array) -> int:
        rows = self._rows_of(as_id_set("ids", ids, self._device()))
        rows = torch.unique(rows[rows >= 0])
        self._storage.delete(rows)
        self._recount()
        return rows.numel()

    @torch.jit.export
    def reset(self) -> None:
        """Empties the index and restarts automatic ids at 0. The fit is kept."""
        if not torch.jit.is_scripting():
            return self._change(self._reset)
        return self._reset()

    def _reset(self) -> None:
        self._storage.reset()
        self.ntotal = 0

    @torch.jit.export
    def shrink(self) -> None:
        """Gives back spare memory: the room to grow, removed rows and the id map."""
        if not torch.jit.is_scripting():
            return self._change(self._storage.shrink)
        return self._storage.shrink()

    def _change(self, change: Callable[..., Result], *arguments: Any) -> Result:
        """Runs all of a change of rows or none, and never compiled: its sizes depend on them."""
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._change)(change, *arguments)
        storage = self._storage
        storage.note_sharing()
        tables = [column._buffers for column in storage.values()]
        tables += storage._buffers, storage.__dict__, self.__dict__
        with Transaction(
            tables, torch.is_inference_mode_enabled() and self._was_made_in_inference()
        ):
            return change(*arguments)

    def _editing(self) -> AbstractContextManager[None]:
        self._storage.note_sharing()
        return super()._editing()

    def _check_empty(self) -> None:
        if self.ntotal > 0:
            raise RuntimeError(
                f"fit would invalidate the {self.ntotal} vectors that this index holds; "
                "call reset() first"
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "ntotal" and value != self._storage.count():
            raise AttributeError("ntotal counts the vectors; change it by add, remove or reset")
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self.ntotal = self._storage.count()  # rows do not survive the meta device
        return self

    # Showing and saving.

    def __repr__(self) -> str:
        has_own_children = len(self._modules) > 1
        return (
            super().__repr__() if has_own_children else f"{self._get_name()}({self.extra_repr()})"
        )

    def _status(self) -> list[str]:
        return [f"ntotal={self.ntotal}", *super()._status()]

    def _content_keys(self) -> list[str]:
        lists = ["list_starts", "list_ends"] if self._has_lists else []
        return [*self._storage, "largest_id", *lists]

    def _contents(self) -> dict[str, Tensor]:
        rows = self._storage.packed(spare_row=False) | {
            "largest_id": stored(self._storage.largest_id)
        }
        return {key: rows[key] for key in self._content_keys()}

    def _load_contents(self, state: StateReader, assign: bool) -> None:
        otherwise = state.tensor("ids", torch.int64, [None]) if assign else self._storage.ends
        device = next(iter(self._learned().values()), otherwise).device
        self._adopt(read_rows(state, self._storage, self._has_lists, device, assign))

    def _adopt(self, rows: dict[str, Any] | Storage) -> None:
        if isinstance(rows, Storage):
            attach(self, "_storage", rows)
        else:
            self._storage.adopt(rows)
        self.ntotal = self._storage.count()
