"""Parquet files as one table whose rows are read by range. The client never opens them: it may not see them."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import itertools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from remote.parallel.iteration.shards import Piece
from remote.resources import MIB
from remote.system import host

_SUFFIXES = (".parquet", ".parq", ".pq")
_MAGIC = b"PAR1"


class ParquetFile(NamedTuple):
    name: str
    """The path as the user would write it. A relative one is looked for on each worker."""
    rows: int
    footer: bytes
    """The footer's digest, by which a reader knows that it has the same file."""
    partition: dict[str, Any]
    """The columns that its folders' names give, as in `year=2024/`."""


class ParquetListing(NamedTuple):
    files: list[ParquetFile]
    schema: Any
    home: str

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    def pieces(self, rows: range) -> Iterator[Piece]:
        spans, first = [], 0
        for file in self.files:
            if span := _overlap(rows, first, file.rows):
                spans.append((file, span))
            first += file.rows
        yield Piece(_read, (spans, self.schema, self.home))


def paths_in(data: Any) -> list[str] | None:
    """The paths, if that is what `data` is. Only the spelling decides, never what happens to be on a disk."""
    if isinstance(data, str | os.PathLike):
        paths = [os.fsdecode(data)]
    elif isinstance(data, list | tuple) and all(isinstance(item, str | os.PathLike) for item in data):
        paths = list(map(os.fsdecode, data))
        named = next(filter(_has_suffix, paths), None)
        if named is None:
            return None
        other = next(itertools.filterfalse(_has_suffix, paths), None)
        if other is not None:
            raise ValueError(
                f"data holds both {named!r}, which names a Parquet file, and {other!r}, which does not. "
                "To have files read, list only those; to split the items as they are, pass collections.UserList(data)"
            )
    else:
        return None
    for path in paths:
        if not path or "://" in path:
            raise ValueError(f"data must be a path on the workers' disks, not {path!r}")
    return paths


def _has_suffix(path: str) -> bool:
    return path[-8:].lower().endswith(_SUFFIXES)


def _overlap(rows: range, first: int, count: int) -> range:
    """Which of the `count` rows from `first` are among `rows`, counted from `first`."""
    return range(max(rows.start - first, 0), min(rows.stop - first, count))


# The rest runs in an actor. `home` is the client's folder: a relative path is looked for there, then in the actor's.


def survey(paths: list[str], home: str) -> ParquetListing:
    import pyarrow

    files: list[ParquetFile] = []
    seen: set[str] = set()
    schema: Any = None
    keys: dict[str, Any] = {}
    for path in map(os.path.expanduser, paths):
        for name, folder in _matches(path, home):
            partitions, fields = _partitions(folder, name, home) if folder else ({}, [])
            keys |= {field.name: field for field in fields}
            for member in folder or [name]:
                real = os.path.realpath(_locate(member, home))
                if real in seen:
                    raise ValueError(f"data names the file {member} twice, so its rows would be counted twice")
                seen.add(real)
                with _opened(member, home) as (reader, footer):
                    own = reader.schema_arrow
                    files.append(ParquetFile(member, reader.metadata.num_rows, footer, partitions.get(member, {})))
                schema = own if schema is None else _unified(schema, own, files[0].name, member)
    added = [field for name, field in keys.items() if name not in schema.names]
    return ParquetListing(files, pyarrow.schema([*schema, *added], schema.metadata), home)


def _locate(name: str, home: str) -> str:
    at_home = os.path.join(home, name)
    return at_home if os.path.exists(at_home) else name


def _matches(path: str, home: str) -> list[tuple[str, list[str]]]:
    """Each file that the path names, and each folder with the Parquet files in it."""
    for root in (home, ""):
        plain = os.path.exists(os.path.join(root, path))
        names = [path] if plain else _glob(path, root)
        matches: list[tuple[str, list[str]]] = []
        for name in names:
            whole = os.path.join(root, name)
            if not os.path.isdir(whole):
                if plain or _is_data(whole):
                    matches.append((name, []))
            elif plain or "**" not in path:  # "**" matches the files in a folder by itself
                members = sorted(_members(name, root))
                if members:
                    matches.append((name, members))
        if matches:
            return matches
    raise FileNotFoundError(
        f"there is no Parquet file at {os.path.join(home, path)} on {host.hostname()}. The workers read the files, "
        "so each must see them: on a shared disk, or shipped with connect(distributed_files=...)"
    )


def _glob(pattern: str, root: str) -> list[str]:
    """A wildcard matches no name that begins with an underscore, as it matches none that begins with a dot."""
    names = glob.glob(pattern, root_dir=root or None, recursive=True)
    return sorted(name for name in names if f"/{name}".count("/_") <= f"/{pattern}".count("/_"))


def _members(folder: str, root: str) -> Iterator[str]:
    for entry in os.listdir(os.path.join(root, folder)):
        name = os.path.join(folder, entry)
        if not os.path.isdir(os.path.join(root, name)):
            if _is_data(os.path.join(root, name)):
                yield name
        elif not entry.startswith((".", "_")):
            yield from _members(name, root)


def _is_data(path: str) -> bool:
    """Writers leave files such as `_SUCCESS` and `_metadata` beside the data, and some give data files no suffix."""
    if os.path.basename(path).startswith((".", "_")):
        return False
    if _has_suffix(path) or not os.path.isfile(path):
        return _has_suffix(path)
    with open(path, "rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def _partitions(members: list[str], folder: str, home: str) -> tuple[dict[str, dict[str, Any]], list[Any]]:
    """The values in each file's `key=value` folders, and their columns."""
    inner = [os.path.relpath(member, folder) for member in members]
    if not any("=" in os.path.dirname(name) for name in inner):
        return {}, []
    from pyarrow import dataset

    base = os.path.abspath(_locate(folder, home))
    with _blamed(folder):
        paths = [os.path.join(base, name) for name in inner]
        found = dataset.dataset(paths, format="parquet", partitioning="hive", partition_base_dir=base)
    values = {part.path: dataset.get_partition_keys(part.partition_expression) for part in found.get_fragments()}
    return dict(zip(members, map(values.__getitem__, paths), strict=True)), list(found.partitioning.schema)


def _unified(schema: Any, other: Any, first: str, name: str) -> Any:
    """Writers differ in the columns' order, in whether they may be null, and in the type of one that is all null."""
    import pyarrow

    if schema.equals(other):
        return schema
    if odd := sorted(set(schema.names) ^ set(other.names)):
        problem = f"only one of them has the column {odd[0]!r}"
    else:
        try:
            return pyarrow.unify_schemas([schema, other])
        except pyarrow.ArrowException as error:
            problem = str(error)
    raise ValueError(f"the Parquet files {first} and {name} do not match: {problem}")


@contextlib.contextmanager
def _blamed(name: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(f"the Parquet file {name} is missing on {host.hostname()}") from None
    except (pyarrow.ArrowException, OSError) as error:
        # these do not mean that the file is damaged
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise ValueError(f"{name} on {host.hostname()} is damaged, or is not Parquet: {error}") from None


@contextlib.contextmanager
def _opened(name: str, home: str) -> Iterator[tuple[Any, bytes]]:
    """A reader, and the digest of the file's footer."""
    import pyarrow.parquet

    with _blamed(name), pyarrow.OSFile(_locate(name, home)) as file:
        reader = pyarrow.parquet.ParquetFile(file, page_checksum_verification=True)
        size = reader.metadata.serialized_size + 8  # its length and the magic follow it
        yield reader, hashlib.sha256(file.read_at(size, file.size() - size)).digest()


def digest(name: str, home: str) -> bytes:
    """Hash every byte of the file, since values can change without changing the footer."""
    hasher = hashlib.sha256()
    with _blamed(name), open(_locate(name, home), "rb") as file:
        while block := file.read(MIB):
            hasher.update(block)
    return hasher.digest()


def _read(_: None, spans: list[tuple[ParquetFile, range]], schema: Any, home: str) -> Any:
    import pyarrow

    tables = []
    for file, rows in spans:
        with _opened(file.name, home) as (reader, footer):
            same = footer == file.footer
            table = pyarrow.Table.from_batches(_batches(reader, rows) if same else [], reader.schema_arrow)
        if not same:
            raise ValueError(f"{file.name} on {host.hostname()} has changed since the run began, or differs by host")
        if len(table) != len(rows):
            raise ValueError(f"{file.name} on {host.hostname()} is damaged: it has fewer rows than it says")
        for field in schema:
            if field.name not in table.schema.names:
                value = pyarrow.scalar(file.partition.get(field.name)).cast(field.type)
                table = table.append_column(field, pyarrow.repeat(value, len(table)))
        tables.append(table if table.schema.equals(schema) else table.select(schema.names).cast(schema))
    return pyarrow.concat_tables(tables) if tables else schema.empty_table()


def _batches(reader: Any, rows: range) -> Iterator[Any]:
    """A row group cannot be entered in the middle, so the rows before the wanted ones are decoded and dropped."""
    first = 0
    for group in range(reader.num_row_groups):
        count = reader.metadata.row_group(group).num_rows
        if wanted := _overlap(rows, first, count):
            position = 0
            for batch in reader.iter_batches(row_groups=[group]):
                if kept := _overlap(wanted, position, len(batch)):
                    yield batch.slice(kept.start, len(kept))
                position += len(batch)
                if position >= wanted.stop:
                    break
        first += count
