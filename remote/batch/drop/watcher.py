"""The life of a dropped file: it settles, is entered in the ledger, is submitted, and gets its result.

The entry holds the job's id and is stored before the job is submitted, and the master passes over an id that it knows.
So each step can be repeated after a crash.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from remote.access import transfer
from remote.access.master_client import MasterClient
from remote.batch.command_spec import CommandItem, CommandSpec
from remote.batch.drop import inputs, result
from remote.batch.drop.inputs import InputContent, InputStamp, UnusableInput
from remote.batch.drop.layout import Layout
from remote.batch.drop.ledger import Ledger, LedgerEntry
from remote.batch.drop.output import write_output
from remote.batch.drop.reruns import RerunSeries
from remote.batch.drop.result import ResultDraft, ResultRecord
from remote.batch.following import followed
from remote.batch.results import copy_files
from remote.batch.spool import Spooler
from remote.batch.submission import submit
from remote.credentials import tokens
from remote.exceptions import ClusterError
from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.messages import Receipt
from remote.protocol.records import printable
from remote.protocol.status import JobView
from remote.transport.connection import TransportError

_PERIOD_S = 0.25
_LONGEST_PERIOD_S = 5.0
_REST_FACTOR = 10
"""Scanning many files should take only a small part of the time, however often jobs change."""
_IDLE_REST_FACTOR = 100
"""While nothing changes, the watcher takes about a hundredth of a core, however many files have piled up."""
_RETRY_S = 5.0
_TURN_S = 2.0
"""How long one round may spend on one user's new files."""
_GRACE_TIMEOUTS = 4
"""A result is given up once its worker has been gone for this many of the cluster's worker timeouts."""
_ZIP_ROOM_BYTES = 1024
"""For each file in a bundle, beyond its content."""


class Watcher:
    """`say` gets a file, and words that complete "It ..."."""

    def __init__(
        self,
        master: MasterClient,
        layout: Layout,
        ledger: Ledger,
        command_spec: CommandSpec,
        settle_s: float,
        say: Callable[[Path, str], object],
    ) -> None:
        self._master, self._layout, self._ledger, self._command_spec, self._say = (
            master,
            layout,
            ledger,
            command_spec,
            say,
        )
        self._settling = inputs.Settling(settle_s)
        self._after = master.find(command_spec.after)
        shipped = sum(path.stat().st_size + _ZIP_ROOM_BYTES for path in command_spec.files.values())
        self._limit_bytes = limits.BUNDLE_BYTES - shipped - _ZIP_ROOM_BYTES
        self._checked: dict[Path, InputStamp] = {}
        """How each input was when it was last compared with what its job was given."""
        self._complaints: dict[Path, str] = {}
        self._retry_at: dict[Path, float] = {}
        self._give_up_at: dict[str, float] = {}
        self._unreachable: set[str] = set()
        self._live: set[str] = set()
        """The jobs that were live when last asked about, and of which the master has told no change since."""
        self._reruns = RerunSeries(master, layout.root)
        self._spooler: Spooler

    def run(self) -> None:
        self._recover()
        with contextlib.closing(Spooler(self._master, self._ledger.output_folder)) as self._spooler:
            while True:
                self._rest(*self._step())

    def _rest(self, least_s: float, most_s: float) -> None:
        """Wait for the next round. After `least_s`, a job's change ends the wait."""
        least_s = min(least_s, _LONGEST_PERIOD_S)
        time.sleep(least_s)
        left_s = min(max(_PERIOD_S, most_s), _LONGEST_PERIOD_S) - least_s
        self._live.difference_update(self._master.wait_for_changes(self._live, left_s))

    def _recover(self) -> None:
        """A result that got to its place has done its part, even if it has since been removed."""
        for path, entry in list(self._ledger.entries.items()):
            if entry.publishing and not ResultDraft(path.parent).files.exists():
                self._ledger.remove(entry)
            elif entry.publishing:
                self._ledger.save(replace(entry, publishing=False))
        for scratch in self._layout.root.iterdir():
            ResultDraft(scratch).discard()

    def _step(self) -> tuple[float, float]:
        """Return the least and the most time to rest, which depend on the time spent scanning."""
        self._ledger.check_held()
        self._unreachable.clear()
        self._take_up_reruns()
        began, began_cpu, under_way = time.monotonic(), time.thread_time(), len(self._ledger.entries)
        new = self._new_files()
        ready = self._settling.ready(new, time.monotonic())
        jobs = {entry.job for entry in self._ledger.entries.values()}
        views = {view.id: view for view in self._master.views(list(jobs - self._live))}
        live = [view.id for view in views.values() if view.is_live]
        self._live.update(live)
        self._spooler.want(jobs)
        self._spooler.follow(live)
        looking_s = time.monotonic() - began
        for path, entry in list(self._ledger.entries.items()):
            if self._is_due(path):
                with self._on_its_own(path):
                    self._follow(path, entry, views.get(entry.job))
        turn_ends: dict[Path, float] = {}
        for path, stamp in ready.items():
            if self._is_due(path) and time.monotonic() < turn_ends.setdefault(path.parent, time.monotonic() + _TURN_S):
                with self._on_its_own(path):
                    self._take(path, stamp)
        idle = not new and len(self._ledger.entries) == under_way
        return _REST_FACTOR * looking_s, _IDLE_REST_FACTOR * (time.thread_time() - began_cpu) if idle else 0

    def _is_due(self, path: Path) -> bool:
        return self._retry_at.get(path, 0) <= time.monotonic()

    @contextlib.contextmanager
    def _on_its_own(self, path: Path) -> Iterator[None]:
        """One file's trouble stops no other."""
        try:
            yield
        except (ClusterError, OSError, ValueError) as error:
            self._ledger.check_held()
            self._retry_at[path] = time.monotonic() + _RETRY_S
            self._complain(path, f"is held up, and will be tried again: {error}")
        else:
            self._retry_at.pop(path, None)

    def _complain(self, path: Path, text: str) -> None:
        if self._complaints.get(path) != text:
            self._complaints[path] = text
            self._say(path, text)

    # New files

    def _new_files(self) -> list[tuple[Path, InputStamp]]:
        new, present = [], set()
        for path in self._layout.inputs(self._complain):
            present.add(path)
            try:
                if path in self._ledger.entries or not (stamp := inputs.stamp_of(path)):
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
        """Raises `OSError` if it never could have."""
        place = self._layout.result_of(path)
        try:
            place.lstat()
        except FileNotFoundError:
            return False
        if not place.is_dir():
            raise FileExistsError(f"{place.name} is in the way of its result, and is not a folder")
        return True

    def _check_finished(self, path: Path, stamp: InputStamp) -> None:
        if self._checked.get(path) != stamp:
            self._checked[path], place = stamp, self._layout.result_of(path)
            record = result.record_before(place, stamp.changed_ns)
            if record and record.sha256 != self._digest_of(path):
                result.mark_outdated(place)
                self._say(path, f"has changed since its result was made. To run it again, remove {place.name}")

    def _digest_of(self, path: Path) -> str | None:
        try:
            return inputs.read(path, self._limit_bytes).digest
        except UnusableInput:
            return None

    def _take(self, path: Path, stamp: InputStamp) -> None:
        try:
            if any(Path(name).parts[0] == path.name for name in self._command_spec.files):
                raise UnusableInput("has the name of something that --files ships with every input")
            content = inputs.read(path, self._limit_bytes)
        except UnusableInput as why:
            if inputs.stamp_of(path) == stamp:
                with self._draft(path) as draft:
                    draft.finish(path, ResultRecord(printable(path.name), None, str(why), None))
                    draft.publish(self._layout.result_of(path))
                self._say(path, f"is not run: it {why}")
            return
        # Opening it has made NFS ask the server, so this stamp is fresher than the one that had settled.
        if inputs.stamp_of(path) == stamp:
            entry = LedgerEntry(tokens.new_id(), path.parent.name, os.fsencode(path.name), content.digest)
            self._ledger.save(entry)
            self._checked[path] = stamp
            self._submit(path, entry, content)

    def _submit(self, path: Path, entry: LedgerEntry, content: InputContent) -> None:
        with tempfile.TemporaryDirectory(prefix="xparl-") as folder:  # the original may change at any moment
            copy = Path(folder, "input")
            copy.write_bytes(content.data)
            copy.chmod(0o700 if content.executable else 0o600)
            template = followed(self._command_spec.template({path.name: copy}, self._after))
        task = self._command_spec.task(CommandItem(path.name, is_file=True), entry.job)
        for stored in submit(self._master, template, [task], entry.user):
            self._complaints.pop(path, None)
            self._say(path, f"is queued as job {entry.job}" + (f", which {stored.unfit}" if stored.unfit else ""))

    # Reruns

    def _take_up_reruns(self) -> None:
        self._reruns.refresh()
        unseen = self._reruns.unseen
        for path in unseen.keys() - (self._layout.inputs(self._complain) if unseen else ()):
            del unseen[path]
        for path in list(unseen):
            if entry := self._ledger.entries.get(path):
                if not self._reruns.successor(path, entry.job):  # otherwise that job's own result comes first
                    del unseen[path]
            elif self._is_due(path):
                with self._on_its_own(path):
                    self._take_up_rerun(path)
                    del unseen[path]

    def _take_up_rerun(self, path: Path) -> None:
        """The old result is moved first. After a crash just then, the input runs as one without a result does."""
        place = self._layout.result_of(path)
        record = result.record_of(place)
        if not (record and record.job and record.sha256 and (job := self._reruns.successor(path, record.job.id))):
            return
        if record.sha256 != self._digest_of(path):
            self._say(path, f"has changed, so the files of its rerun, job {job}, come only with `xparl fetch`")
            return
        earlier = place.rename(place.with_name(f"{place.name}.{record.job.id}"))
        self._ledger.save(LedgerEntry(job, path.parent.name, os.fsencode(path.name), record.sha256))
        self._say(path, f"is rerun as job {job}; its last result is now {earlier.name}")

    # Files that have a job

    def _follow(self, path: Path, entry: LedgerEntry, view: JobView | None) -> None:
        if why := self._why_unwanted(path, entry):
            self._withdraw(path, entry, why)
        elif entry.job in self._live:
            return
        elif view is None:  # it never got to the master, or this is another cluster
            content = inputs.read(path, self._limit_bytes)
            if content.digest == entry.sha256:
                self._submit(path, entry, content)
        else:
            self._collect(path, entry, self._master.explain(entry.job))

    def _why_unwanted(self, path: Path, entry: LedgerEntry) -> str:
        """Completes "Its input ..."."""
        if not (stamp := inputs.stamp_of(path)):
            return "was removed"
        if self._has_result(path):
            return "has a result already"
        if self._checked.get(path) != stamp and self._digest_of(path) != entry.sha256:
            return "was changed"
        self._checked[path] = stamp
        return ""

    def _withdraw(self, path: Path, entry: LedgerEntry, why: str) -> None:
        self._ledger.check_held()
        if self._master.views([entry.job]):
            self._master.ask(m.Cancel(entry.job, f"was cancelled, since its input {why}"), m.Done)
        self._forget(path, entry)
        self._say(path, f"{why}, so job {entry.job} is withdrawn")

    def _forget(self, path: Path, entry: LedgerEntry) -> None:
        self._ledger.remove(entry)
        self._give_up_at.pop(entry.job, None)
        self._complaints.pop(path, None)

    def _collect(self, path: Path, entry: LedgerEntry, known: m.Explanation) -> None:
        job = known.job
        gone = bool(job.attempts) and known.holder is None
        if gone and not self._has_waited_for(job):
            return
        with self._draft(path) as draft:
            lost, receipts = (f"its worker on {job.hostname} is gone", []) if gone else self._fetch(known, draft)
            came_to_its_end = job.state != "cancelled" and (job.exit_code is not None or job.signal)
            if lost and came_to_its_end and entry.losses < limits.LOSSES:
                self._give_up_at.pop(entry.job, None)
                self._ledger.replace(entry, tokens.new_id())
                self._say(path, f"runs again: the result of job {job.id} is lost, since {lost}")
                return
            trouble = f"was run, but its output and files are lost, since {lost}" if lost else None
            record = ResultRecord(printable(path.name), entry.sha256, trouble, job)
            draft.finish(path, record)
            self._checked.pop(path, None)
            if why := self._why_unwanted(path, entry):  # a large result takes long to fetch
                self._withdraw(path, entry, why)
                return
            try:
                self._ledger.save(replace(entry, publishing=True))
                draft.publish(self._layout.result_of(path))
            finally:
                if draft.files.exists():  # once the draft is discarded, it would pass for published
                    self._ledger.save(entry)
        self._forget(path, entry)
        self._acknowledge(path, known, receipts)
        outcome = trouble or ("succeeded" if job.state == "succeeded" else job.reason)
        self._say(path, f"{outcome}; see {self._layout.result_of(path).name}")

    def _acknowledge(self, path: Path, known: m.Explanation, receipts: list[Receipt]) -> None:
        """Only for a result that is in its place, since a draft may still be thrown away."""
        try:
            if receipts:
                with self._master.holder(known) as worker:
                    transfer.acknowledge(worker, known.job.id, receipts)
        except ClusterError as error:
            self._say(path, f"has its result, but the worker still counts job {known.job.id} as unfetched: {error}")

    def _has_waited_for(self, job: JobView) -> bool:
        grace_s = _GRACE_TIMEOUTS * self._master.welcome.settings.worker_timeout_s
        return time.monotonic() >= self._give_up_at.setdefault(job.id, time.monotonic() + grace_s)

    def _fetch(self, known: m.Explanation, draft: ResultDraft) -> tuple[str, list[Receipt]]:
        """Returns why there is nothing to be had, if that is so, and the receipts for what has come."""
        job, holder = known.job, known.holder
        self._give_up_at.pop(job.id, None)
        if holder is None:
            return "", []
        if holder.id in self._unreachable:  # each try would hold everything else up for a timeout
            raise ClusterError(f"the worker on {holder.hostname} is unreachable")
        try:
            with self._master.holder(known) as worker, draft.output.open("wb") as output:
                listing = transfer.list_files(worker, job.id)
                copies = copy_files(worker, job.id, listing, draft.files)
                copies.check()
                if not write_output(self._master, self._spooler, known, worker, output, self._unreachable):
                    raise ClusterError(f"job {job.id} is still ending on {holder.hostname}")
                # A job that wrote nothing looks like one whose folder has been swept away, but for its age.
                keep_s = None if listing.files or output.tell() else listing.keep_s
        except TransportError:
            self._unreachable.add(holder.id)
            raise
        if listing.discarded:
            return "its files were discarded", []
        if keep_s is not None and self._master.ask(m.Hello(), m.Welcome).time - (job.ended_at or 0) > keep_s:
            return f"--keep has run out on {holder.hostname}", []
        return "", copies.receipts

    @contextlib.contextmanager
    def _draft(self, path: Path) -> Iterator[ResultDraft]:
        draft = ResultDraft(path.parent)
        try:
            draft.begin()
            yield draft
        finally:
            draft.discard()
