"""What the release stored, and opens without a cluster."""

import importlib.util
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from remote.calls.pickling.values import load
from remote.launch.daemons.config import Ticket
from remote.launch.slurm.launch_folder import abandoned
from remote.master.state.store import Store
from tests.stored import release


@pytest.mark.parametrize("name", ["every_field.db", f"{release.STATE}/master.db"])
def test_every_field_of_the_masters_records_keeps_its_name_and_value(name, tmp_path):
    path = release.copy(name, tmp_path / "master.db")
    with closing(sqlite3.connect(path)) as db:
        tables = {
            table: [
                msgspec.msgpack.decode(row[:-4]) for (row,) in db.execute(f"SELECT record FROM {table} ORDER BY rowid")
            ]
            for table in ("principals", "workers", "jobs", "usage")
        }
    assert all(tables.values())
    with closing(Store(path)) as store:
        loaded = store.load()
    for table, records in tables.items():
        release.assert_kept(records, getattr(loaded, table), table)


def test_stop_ends_the_daemons_that_the_release_recorded(machine):
    folder, processes = machine.home / f"hosts/{release.HOST}/daemons", []
    for path in list(release.copy("home/hosts/sample/daemons", folder).iterdir()):
        processes.append(process := machine.spawn("-S", "-c", "input()"))
        record = json.loads(path.read_text())
        path.unlink()
        alive = {
            "pid": process.pid,
            "boot_id": Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
            "start_ticks": int(Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[19]),
        }
        assert alive.keys() <= record.keys()
        (folder / f"{record['role']}-{process.pid}.json").write_text(json.dumps(record | alive))
    said = machine.xparl("stop").stdout.splitlines()
    assert said == [f"Stopped the {role} of 127.0.0.1:9006." for role in ("master", "monitor", "worker")]
    assert [process.wait(10) for process in processes] == [-15] * 3


def test_a_slurm_launch_is_found_and_its_ticket_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("XPARL_HOME", str(tmp_path))
    folder = release.copy("home/hosts/sample/slurm", tmp_path / f"hosts/{release.HOST}/slurm")
    ((launcher, launch),) = abandoned()
    assert (launcher.role, launcher.address, launch.jobs.name) == ("launcher", "127.0.0.1:9006", "xparl-launch")
    ticket = (folder / "launch/first").read_bytes()
    fields = msgspec.msgpack.decode(ticket)
    assert fields.pop("type") == "Ticket"
    release.assert_kept(fields, msgspec.msgpack.decode(ticket, type=Ticket))
    # Slurm keeps the script of a pending allocation, so the module that the script runs must stay.
    words = (folder / "launch/first.sh").read_text().split()
    assert importlib.util.find_spec(words[words.index("-m") + 1])


def test_what_users_pickled_themselves_loads(machine):
    release.run_program(
        machine,
        """
        check_instances(load("instances.pickle"))
        check_instances([*instances()[:2], *load("instances.cloudpickle")])
        check_given(**load("given.pickle"))
        """,
    )


def test_a_constructors_arrays_and_tables_load_on_any_python():
    arrays, tables = load(release.read("pickles/data.arguments"))
    assert arrays["strided"].tolist() == [[3, 1], [11, 9]]
    assert arrays["large"].tolist() == [index % 7 for index in range(1 << 16)]
    assert arrays["fortran"].flags.f_contiguous and arrays["fortran"].tolist() == arrays["small"].tolist()
    assert (arrays["records"].tolist(), arrays["objects"].tolist()) == ([(1, 2.5)], ["a", None])
    assert [type(table).__name__ for table in tables] == ["Int64Array", "ChunkedArray", "Table", "RecordBatch"]
    assert [table.to_pylist() for table in tables] == 2 * [[5, 6, 7]] + 2 * [[{"n": 5}, {"n": 6}, {"n": 7}]]


def test_a_constructors_tensors_load():
    torch = pytest.importorskip("torch")
    tensors, grid = load(release.read("pickles/tensors.arguments")), torch.arange(6.0).reshape(2, 3)
    torch.testing.assert_close(tensors, [grid, grid.T, grid.to(torch.bfloat16), grid, grid[:0]])
    assert type(tensors[3]) is torch.nn.Parameter and tensors[3].requires_grad
