"""Making an actor's process like its creator's: the folder, variables and code, and the settings of libraries."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import TYPE_CHECKING

from remote.calls.pickling import shared_files
from remote.client import hosted_actor
from remote.job.actor import error_hints, repeated_imports
from remote.job.actor.questions import Absent, Questions
from remote.job_protocol import messages as job_messages
from remote.job_protocol import steps
from remote.job_protocol.startup import xparl_steps
from remote.shipping import imports, project
from remote.shipping.code import modules, namespaces
from remote.shipping.environment import context as contexts
from remote.shipping.environment import libraries, random_streams, variables, warning_filters
from remote.shipping.environment.context import Context
from remote.shipping.files.tree import TreeEntry

if TYPE_CHECKING:
    from remote.job.actor.mirror.local_copy import Mirror
    from remote.job.actor.mirror.write_back import WriteBack

_DETACHED_TIMEOUT_S = 1.0
"""How long a restarted detached actor waits for its creator, which may have gone long ago."""
_NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb3", "wekafs", "panfs")


def enter_project(context: Context, spawn: job_messages.Spawn, questions: Questions) -> WriteBack | None:
    """Set the variables and enter the client's folder or a mirror of it. Return the mirror's `WriteBack`, if any."""
    questions.creator, questions.shows_logs = context.client, context.shows_logs
    os.umask(context.umask)
    if context.near_variables is not None:
        _set_variables(context, context.near_variables, [])
        return _enter(context, spawn, None)
    if context.unaided:
        questions.await_creator(10 if spawn.attempt == 1 else _DETACHED_TIMEOUT_S)
    else:  # The timeout is longer than the master's, so that the callers of a dead creator's actor are told the cause.
        questions.depend_on_creator(spawn.settings.client_timeout_s + spawn.settings.connection_timeout_s)
    is_near = _is_shared(context, context.cwd, questions)
    far_roots = list(context.roots)
    if is_near:  # The first root is the working folder, which has just been tested.
        far_roots = [root for root in far_roots[1:] if not _is_shared(context, root, questions)]
    is_mirrored = context.follows and bool(far_roots)
    shared_files.is_far = not is_near
    try:
        _set_variables(context, *questions.ask("arrived", is_near, is_mirrored))
        first = questions.ask("changes", far_roots, 0) if is_mirrored else None
    except Absent:
        assert context.unaided is not None
        _set_variables(context, *context.unaided[:2])
        entries = (TreeEntry(*entry) for entry in context.unaided[3])
        first = 0, [entry for entry in entries if not is_near or project.is_in_any(entry.path, far_roots)]
    if not (is_mirrored and first):
        return _enter(context, spawn, None)
    from remote.job.actor.mirror.local_copy import Mirror

    mirror = Mirror(spawn, context, far_roots, questions)
    mirror.fill(*first)
    return _enter(context, spawn, mirror)


def _is_shared(context: Context, root: str, questions: Questions) -> bool:
    """Whether the folder at this path is the client's own, and this process can write there if the client can."""
    (theirs, is_writable), ours = context.roots[root], contexts.identity_of(root)
    if theirs is None or ours is None or os.geteuid() not in (context.user_id, 0):
        return False
    if not os.access(root, os.R_OK | os.X_OK | (os.W_OK if is_writable else 0)):
        return False
    # On one machine, equal identities mean yes and different inodes mean no. Any other case needs the client's help.
    if ours == theirs or (ours[0] == theirs[0] and ours[2] != theirs[2]):
        return ours == theirs
    try:
        verdict = questions.ask("is_same_folder", root, ours, "")
        return bool(_is_marker_seen(root, ours, questions) if verdict is None else verdict)
    except Absent:  # An inode has the same number on all the machines that mount one network file system.
        import psutil

        mounts = [mount for mount in psutil.disk_partitions(all=True) if project.is_inside(root, mount.mountpoint)]
        mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
        return ours[2] == theirs[2] and mount is not None and mount.fstype in _NETWORK_FILE_SYSTEMS


def _is_marker_seen(root: str, ours: contexts.Identity, questions: Questions) -> bool:
    """Ask whether the client sees a file that is created here. A copy of a folder can be alike in every other way."""
    marker = Path(root, f".xparl-{os.urandom(8).hex()}")
    try:
        marker.touch(exist_ok=False)
    except OSError:
        return False
    try:
        return bool(questions.ask("is_same_folder", root, ours, marker.name))
    finally:
        with contextlib.suppress(OSError):
            marker.unlink()


def _set_variables(context: Context, given: variables.Variables, withheld: list[bytes]) -> None:
    variables.fixed.update(context.fixed_variables)
    variables.apply(given.items())
    if xparl_steps.VARIABLE in os.environ:  # A high-priority job's child programs count their steps through this path.
        os.environb[b"PYTHONPATH"] = steps.python_path(os.environb)
    if withheld:
        variables.note_misses(withheld)
    variables.note_start(context.own_variables)


def _enter(context: Context, spawn: job_messages.Spawn, mirror: Mirror | None) -> WriteBack | None:
    locate = mirror.paths.locate if mirror else str
    compiled = [] if context.follows and not mirror else context.compiled  # A shared folder's own build works here.
    imports.provider = modules.Catalog(spawn.code, locate if context.follows else None, compiled)
    if context.follows:
        os.chdir(locate(context.cwd))
        os.environ["PWD"] = os.getcwd()
        error_hints.in_private_folder = False
        sys.path[:1] = map(locate, context.search_path)  # The first entry is the private folder.
    hosted_actor.patterns = context.patterns
    _pose_as_script(context, context.script_file and locate(context.script_file))
    if mirror is None:
        return None
    from remote.job.actor.mirror import file_hooks, write_back

    project.mapping = mirror.paths
    repeated_imports.mirror = mirror
    file_hooks.install(mirror)
    return write_back.WriteBack(mirror, spawn.job)


def _pose_as_script(context: Context, file: str | None) -> None:
    """Make `__main__` pass for the script. `multiprocessing` reads its spec to decide what a spawned child imports."""
    script = vars(sys.modules["__main__"])
    namespaces.adopt(context.script, script)
    if file:
        script["__file__"] = file
    if context.script_module != "":
        script["__spec__"] = ModuleSpec(context.script_module or f"{context.script_package}.__main__".lstrip("."), None)
    script["__package__"] = context.script_package
    sys.argv = context.argv


def adopt_state(context: Context, number: str) -> None:
    """Apply the part of the context that needs none of the program's code."""
    contexts.lineage = f"{context.number}.{number}"
    sys.setrecursionlimit(max(context.recursion_limit, sys.getrecursionlimit()))
    warning_filters.apply(context.warning_filters)
    if context.follows:  # Only the change history, which is the first observer, stays outside this one.
        imports.around_import.insert(1, functools.partial(repeated_imports.protect_files, list(context.roots)))
    imports.around_import.append(random_streams.RandomStreams(context.seeds, contexts.lineage).importing)
    imports.when_imported("multiprocessing.shared_memory", shared_files.leave_attached_segments_alone)
    for library, state in context.switches.items():
        imports.when_imported(library, functools.partial(libraries.apply_switches, library, state))
