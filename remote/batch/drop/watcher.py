"""The life of a dropped file: it settles, is entered in the ledger, is submitted, and gets its result.

The ledger entry holds the job's id and is stored before the job is submitted, and the master ignores a submission
whose id it knows. So each step can be repeated after a crash.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from remote.access import transfer
from remote.access.master_client import MasterClient
from remote.batch.command_spec import CommandItem, CommandSpec
from remote.batch.drop import inputs, result
from remote.batch.drop.fetcher import ResultFetcher
from remote.batch.drop.inputs import InputContent, InputStamp, UnusableInput
from remote.batch.drop.layout import Layout
from remote.batch.drop.ledger import Ledger, LedgerEntry
from remote.batch.drop.reruns import RerunSeries
from remote.batch.drop.result import ResultDraft, ResultRecord
from remote.batch.following import followed
from remote.batch.spool import Spooler
from remote.batch.submission import submit
from remote.credentials import tokens
from remote.exceptions import ClusterError
from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.records import printable
from remote.protocol.status import JobView

_PERIOD_S = 0.25
_LONGEST_PERIOD_S = 5.0
_REST_FACTOR = 10
"""Scanning many files should take only a small part of the time, however often jobs change."""
_IDLE_REST_FACTOR = 100
"""While nothing changes, the watcher takes about a hundredth of a core, however many files have piled up."""
_RETRY_S = 5.0
_TURN_S = 2.0
"""How long one round may spend on one user's new files."""
_ZIP_ROOM_BYTES = 1024
"""What each file adds to a bundle's size, beyond its content."""


@dataclass
class Watcher:
    """`say` gets a file, and words that complete "It ..."."""

    master: MasterClient
    layout: Layout
    ledger: Ledger
    command_spec: CommandSpec
    settle_s: float
    say: Callable[[Path, str], object]

    def __post_init__(self) -> None:
        self._settling = inputs.Settling(self.settle_s)
        self._after = self.master.find(self.command_spec.after)
        shipped = sum(path.stat().st_size + _ZIP_ROOM_BYTES for path in self.command_spec.files.values())
        self._limit_bytes = limits.BUNDLE_BYTES - shipped - _ZIP_ROOM_BYTES
        self._checked: dict[Path, InputStamp] = {}
        """Each input's stamp when its content was last compared with what its job was given."""
        self._complaints: dict[Path, str] = {}
        self._retry_at: dict[Path, float] = {}
        self._live: set[str] = set()
        """The jobs that were live when last asked about, and of which the master has told no change since."""
        self._reruns = RerunSeries(self.master, self.layout.root)

    def run(self) -> None:
        self._recover()
        with contextlib.closing(Spooler(self.master, self.ledger.output_folder)) as spooler:
            self._fetcher = ResultFetcher(self.master, spooler)
            while True:
                self._run_round(spooler)

    def _recover(self) -> None:
        """Clean up after a crash. An entry whose draft is gone was published, even if the result is now removed."""
        for path, entry in list(self.ledger.entries.items()):
            if entry.publishing and not ResultDraft(path.parent).files.exists():
                self.ledger.remove(entry)
            elif entry.publishing:
                self.ledger.save(replace(entry, publishing=False))
        for scratch in self.layout.root.iterdir():
            ResultDraft(scratch).discard()

    def _run_round(self, spooler: Spooler) -> None:
        self.ledger.check_held()
        self._fetcher.unreachable.clear()
        self._take_up_reruns()
        began, began_cpu, under_way = time.monotonic(), time.thread_time(), len(self.ledger.entries)
        new = self._new_files()
        ready = self._settling.ready(new, time.monotonic())
        jobs = {entry.job for entry in self.ledger.entries.values()}
        views = {view.id: view for view in self.master.views(list(jobs - self._live))}
        live = [view.id for view in views.values() if view.is_live]
        self._live.update(live)
        spooler.want(jobs)
        spooler.follow(live)
        pause_s = min(_REST_FACTOR * (time.monotonic() - began), _LONGEST_PERIOD_S)
        for path, entry in list(self.ledger.entries.items()):
            if self._is_due(path):
                with self._retrying_later(path):
                    self._advance(path, entry, views.get(entry.job))
        turn_ends: dict[Path, float] = {}
        for path, stamp in ready.items():
            if self._is_due(path) and time.monotonic() < turn_ends.setdefault(path.parent, time.monotonic() + _TURN_S):
                with self._retrying_later(path):
                    self._accept(path, stamp)
        idle = not new and len(self.ledger.entries) == under_way
        rest_s = max(_PERIOD_S, _IDLE_REST_FACTOR * (time.thread_time() - began_cpu) if idle else 0)
        time.sleep(pause_s)  # only after this pause does a job's change start the next round
        changed = self.master.wait_for_changes(self._live, min(rest_s, _LONGEST_PERIOD_S) - pause_s)
        self._live.difference_update(changed)

    def _is_due(self, path: Path) -> bool:
        return self._retry_at.get(path, 0) <= time.monotonic()

    @contextlib.contextmanager
    def _retrying_later(self, path: Path) -> Iterator[None]:
        """Report an error about this file and try it again later, so that the other files go on."""
        try:
            yield
        except (ClusterError, OSError, ValueError) as error:
            self.ledger.check_held()
            self._retry_at[path] = time.monotonic() + _RETRY_S
            self._complain(path, f"is held up, and will be tried again: {error}")
        else:
            self._retry_at.pop(path, None)

    def _complain(self, path: Path, text: str) -> None:
        if self._complaints.get(path) != text:
            self._complaints[path] = text
            self.say(path, text)

    # New files

    def _new_files(self) -> list[tuple[Path, InputStamp]]:
        new, present = [], set()
        for path in self.layout.inputs(self._complain):
            present.add(path)
            try:
                if path in self.ledger.entries or not (stamp := inputs.stamp_of(path)):
                    continue
                if self._has_result(path):
                    self._check_finished(path, stamp)
                else:
                    new.append((path, stamp))
            except OSError as error:
                self._complain(path, f"is passed over: {error}")
        self._checked = {path: stamp for path, stamp in self._checked.items() if path in present}
        return new

    def _has_result(self, path: Path) -> bool:
        """Raise `OSError` if the input could never get a result, as when the result's name is taken or too long."""
        place = self.layout.result_of(path)
        try:
            place.lstat()
        except FileNotFoundError:
            return False
        if not place.is_dir():
            raise FileExistsError(f"{place.name} is in the way of its result, and is not a folder")
        return True

    def _check_finished(self, path: Path, stamp: InputStamp) -> None:
        if self._checked.get(path) != stamp:
            self._checked[path], place = stamp, self.layout.result_of(path)
            record = result.record_before(place, stamp.changed_ns)
            if record and record.sha256 != self._digest_of(path):
                result.mark_outdated(place)
                self.say(path, f"has changed since its result was made. To run it again, remove {place.name}")

    def _digest_of(self, path: Path) -> str | None:
        try:
            return inputs.read(path, self._limit_bytes).digest
        except UnusableInput:
            return None

    def _accept(self, path: Path, stamp: InputStamp) -> None:
        try:
            if any(Path(name).parts[0] == path.name for name in self.command_spec.files):
                raise UnusableInput("has the name of something that --files ships with every input")
            content = inputs.read(path, self._limit_bytes)
        except UnusableInput as why:
            if inputs.stamp_of(path) == stamp:
                with ResultDraft(path.parent).begun() as draft:
                    draft.finish(path, ResultRecord(printable(path.name), None, str(why), None))
                    draft.publish(self.layout.result_of(path))
                self.say(path, f"is not run: it {why}")
            return
        # Opening the file has made NFS ask the server, so this stamp is fresher than the one that had settled.
        if inputs.stamp_of(path) == stamp:
            entry = LedgerEntry(tokens.new_id(), path.parent.name, os.fsencode(path.name), content.digest)
            self.ledger.save(entry)
            self._checked[path] = stamp
            self._submit(path, entry, content)

    def _submit(self, path: Path, entry: LedgerEntry, content: InputContent) -> None:
        with tempfile.TemporaryDirectory(prefix="xparl-") as folder:  # the original may change at any moment
            copy = Path(folder, "input")
            copy.write_bytes(content.data)
            copy.chmod(0o700 if content.executable else 0o600)
            template = followed(self.command_spec.template({path.name: copy}, self._after))
        task = self.command_spec.task(CommandItem(path.name, is_file=True), entry.job)
        for stored in submit(self.master, template, [task], entry.user):
            self._complaints.pop(path, None)
            self.say(path, f"is queued as job {entry.job}" + (f", which {stored.unfit}" if stored.unfit else ""))

    # Reruns

    def _take_up_reruns(self) -> None:
        self._reruns.refresh()
        unseen = self._reruns.unseen
        for path in unseen.keys() - (self.layout.inputs(self._complain) if unseen else ()):
            del unseen[path]
        for path in list(unseen):
            if entry := self.ledger.entries.get(path):
                if not self._reruns.successor(path, entry.job):  # otherwise that job's own result comes first
                    del unseen[path]
            elif self._is_due(path):
                with self._retrying_later(path):
                    self._take_up_rerun(path)
                    del unseen[path]

    def _take_up_rerun(self, path: Path) -> None:
        """Move the old result aside first. After a crash at that point, the input simply runs as a new one."""
        place = self.layout.result_of(path)
        record = result.record_of(place)
        job = self._reruns.successor(path, record.job.id) if record and record.job else None
        if not (job and record and record.job and record.sha256):
            return
        if record.sha256 != self._digest_of(path):
            self.say(path, f"has changed, so the files of its rerun, job {job}, come only with `xparl fetch`")
            return
        earlier = place.rename(place.with_name(f"{place.name}.{record.job.id}"))
        self.ledger.save(LedgerEntry(job, path.parent.name, os.fsencode(path.name), record.sha256))
        self.say(path, f"is rerun as job {job}; its last result is now {earlier.name}")

    # Files that have a job

    def _advance(self, path: Path, entry: LedgerEntry, view: JobView | None) -> None:
        if why := self._why_unwanted(path, entry):
            self._withdraw(path, entry, why)
        elif entry.job in self._live:
            return
        elif view is None:  # the job never reached the master, or this is another cluster
            content = inputs.read(path, self._limit_bytes)
            if content.digest == entry.sha256:
                self._submit(path, entry, content)
        else:
            self._collect(path, entry, self.master.explain(entry.job))

    def _why_unwanted(self, path: Path, entry: LedgerEntry) -> str:
        """Return why the job is no longer wanted, in words that complete "Its input ...", or else nothing."""
        if not (stamp := inputs.stamp_of(path)):
            return "was removed"
        if self._has_result(path):
            return "has a result already"
        if self._checked.get(path) != stamp and self._digest_of(path) != entry.sha256:
            return "was changed"
        self._checked[path] = stamp
        return ""

    def _withdraw(self, path: Path, entry: LedgerEntry, why: str) -> None:
        self.ledger.check_held()
        if self.master.views([entry.job]):
            self.master.ask(m.Cancel(entry.job, f"was cancelled, since its input {why}"), m.Done)
        self._forget(path, entry)
        self.say(path, f"{why}, so job {entry.job} is withdrawn")

    def _forget(self, path: Path, entry: LedgerEntry) -> None:
        self.ledger.remove(entry)
        self._fetcher.give_up_at.pop(entry.job, None)
        self._complaints.pop(path, None)

    def _collect(self, path: Path, entry: LedgerEntry, known: m.Explanation) -> None:
        job = known.job
        if self._fetcher.awaits_worker(known):
            return
        with ResultDraft(path.parent).begun() as draft:
            lost, receipts = self._fetcher.fetch(known, draft)
            came_to_its_end = job.state != "cancelled" and (job.exit_code is not None or job.signal)
            if lost and came_to_its_end and entry.losses < limits.LOSSES:
                self._forget(path, entry)  # first, so that an input never has two entries
                self.ledger.save(replace(entry, job=tokens.new_id(), losses=entry.losses + 1))
                self.say(path, f"runs again: the result of job {job.id} is lost, since {lost}")
                return
            trouble = f"was run, but its output and files are lost, since {lost}" if lost else None
            record = ResultRecord(printable(path.name), entry.sha256, trouble, job)
            draft.finish(path, record)
            self._checked.pop(path, None)
            if why := self._why_unwanted(path, entry):  # the input may have changed during a long fetch
                self._withdraw(path, entry, why)
                return
            try:
                self.ledger.save(replace(entry, publishing=True))
                draft.publish(self.layout.result_of(path))
            finally:
                if draft.files.exists():  # or else the discarded draft would later count as published
                    self.ledger.save(entry)
        self._forget(path, entry)
        self._acknowledge(path, known, receipts)
        outcome = trouble or ("succeeded" if job.state == "succeeded" else job.reason)
        self.say(path, f"{outcome}; see {self.layout.result_of(path).name}")

    def _acknowledge(self, path: Path, known: m.Explanation, receipts: list[m.Receipt]) -> None:
        """Tell the worker that it may remove the files. This must follow publishing, since a draft may be discarded."""
        try:
            if receipts:
                with self.master.worker_session(known) as worker:
                    transfer.acknowledge(worker, known.job.id, receipts)
        except ClusterError as error:
            self.say(path, f"has its result, but the worker still counts job {known.job.id} as unfetched: {error}")
