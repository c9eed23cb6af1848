"""`XPARL_HOME`: where tokens, addresses and the records of running daemons are kept, and how a cluster is found.

    tokens/HOST_PORT          a token for each cluster that this user started or logged in to
    login                     the address of the last `xparl login`
    hosts/HOSTNAME/daemons/   a record for each master and worker that this user runs on that machine
    hosts/HOSTNAME/PORT/      the default state folder of a cluster on that machine
    hosts/HOSTNAME/starts/    the flags that `xparl start` remembers for each port
    hosts/HOSTNAME/slurm/     what the workers of each `xparl launch slurm` read at their start

Only the first two and the last mean anything on another machine, so the home may be on NFS.
"""

from __future__ import annotations

import os
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple
from urllib.parse import quote

import msgspec

from remote.exceptions import ClusterError
from remote.wire import host
from remote.wire.atomic import PartialFile
from remote.wire.credentials import Token
from remote.wire.host import Address

if TYPE_CHECKING:
    from remote.wire.messages import Welcome

DaemonRole = Literal["master", "worker", "monitor", "launcher"]

JOB_TOKEN = "XPARL_JOB_TOKEN"
JOB_CALL_SECRET = "XPARL_JOB_CALL_SECRET"


def root() -> Path:
    return Path(os.environ.get("XPARL_HOME") or "~/.xparl").expanduser().absolute()


def host_folder() -> Path:
    return root() / "hosts" / quote(host.hostname(), safe="")


def state_folder(port: int, state_dir: Path | None) -> Path:
    """Of the cluster with that port, on this machine."""
    hosts = state_dir.expanduser().absolute() if state_dir else host_folder().parent
    return hosts / host_folder().name / str(port)


def private_folder(path: Path) -> Path:
    """Make the folder and its missing parents, readable by their owner alone."""
    if not path.is_dir():
        private_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    return path


def write_private(path: Path, data: bytes) -> None:
    """Replace the file in one step."""
    with PartialFile(private_folder(path.parent)) as partial:
        partial.file.write(data)
        partial.commit(path, synced=True)


class Daemon(msgspec.Struct, frozen=True):
    """A recorded process. A pid alone could by now be somebody else's."""

    role: DaemonRole
    address: str
    pid: int
    boot_id: str
    start_ticks: int | None
    with_master: bool = False
    """For a worker: `xparl start` ran it."""

    @classmethod
    def of_this_process(cls, role: DaemonRole, address: Address, with_master: bool = False) -> Daemon:
        return cls(role, str(address), os.getpid(), host.boot_id(), _start_ticks(os.getpid()), with_master)

    @property
    def path(self) -> Path:
        return host_folder() / "daemons" / f"{self.role}-{self.pid}.json"

    def is_running(self) -> bool:
        ticks = _start_ticks(self.pid)
        return self.boot_id == host.boot_id() and ticks is not None and ticks == self.start_ticks

    def record(self) -> None:
        write_private(self.path, msgspec.json.encode(self))

    def erase(self) -> None:
        self.path.unlink(missing_ok=True)


def _start_ticks(pid: int) -> int | None:
    """When the process started, in ticks since boot, which no change of the clock moves. None if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] == b"Z" else int(fields[19])


def running_daemons() -> list[Daemon]:
    """This user's daemons on this machine. Records of those that have ended are removed."""
    daemons = []
    for path in sorted((host_folder() / "daemons").glob("*.json")):
        try:
            daemon = msgspec.json.decode(path.read_bytes(), type=Daemon)
        except (OSError, msgspec.DecodeError):
            continue
        if daemon.is_running():
            daemons.append(daemon)
        else:
            path.unlink(missing_ok=True)
    return daemons


def _token_path(address: Address) -> Path:
    name = host.hostname() if host.is_local(address.resolved().host) else address.host
    return root() / "tokens" / f"{quote(name, safe='')}_{address.port}"


def store_token(address: Address, token: Token) -> None:
    write_private(_token_path(address), f"{token.reveal()}\n".encode())


def stored_token(address: Address) -> Token:
    return _read_token(_token_path(address))


def _read_token(path: Path) -> Token:
    return Token.parse(path.read_text(encoding="utf-8", errors="replace"), str(path))


def store_login(address: Address, token: Token) -> None:
    try:
        old = stored_token(address)
    except (FileNotFoundError, ClusterError):
        old = token
    if old.role == "owner" and old.master_key == token.master_key and old.secret != token.secret:
        raise ClusterError(
            f"you own the cluster at {address}, and this login would replace the owner's token. "
            "To act as somebody else, set XPARL_TOKEN or another XPARL_HOME"
        )
    store_token(address, token)
    write_private(root() / "login", f"{address}\n".encode())


def default_address() -> Address | None:
    """The cluster that is meant when none is named."""
    if text := os.environ.get("XPARL_ADDRESS"):
        return _address_in("XPARL_ADDRESS", text)
    running = sorted({daemon.address for daemon in running_daemons()})
    if len(running) > 1 and len({Address.parse(name).resolved() for name in running}) > 1:
        raise ClusterError(f"several clusters run here: {', '.join(running)}. Name one, or set XPARL_ADDRESS")
    if running:
        return Address.parse(running[0])
    login = root() / "login"
    return _address_in(login, login.read_text(encoding="utf-8-sig", errors="replace")) if login.exists() else None


def _address_in(source: str | Path, text: str) -> Address:
    try:
        return Address.parse(text)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


class Access(NamedTuple):
    """A cluster, and the secrets that open it. `call_secret` is what workers and actors are shown."""

    address: Address
    token: Token
    call_secret: bytes


def job_access() -> Access | None:
    """Inside a job, its own credential."""
    if JOB_TOKEN not in os.environ:
        return None
    token = Token.parse(os.environ[JOB_TOKEN], JOB_TOKEN)
    return Access(Address.parse(os.environ["XPARL_ADDRESS"]), token, bytes.fromhex(os.environ[JOB_CALL_SECRET]))


def _candidates(address: Address, given: str | None) -> list[Access]:
    if given is not None:
        tokens = [Token.parse(given, "the given token")]
    elif (text := os.environ.get("XPARL_TOKEN")) is not None:
        if not text.strip():  # a failed `$(xparl token add NAME)` must not act with the owner's stored token
            raise ClusterError("wrong token: XPARL_TOKEN is set, but empty. Unset it to use a stored token")
        tokens = [Token.parse(text, "XPARL_TOKEN")]
    elif access := job_access():
        return [access._replace(address=address)]
    else:
        tokens = _stored_tokens(address)
    return [Access(address, token, token.secret) for token in tokens]


def _stored_tokens(address: Address) -> list[Token]:
    """A master goes by many names, so any token for its port may be the one.

    Trying reveals nothing: the handshake ends before our key is shown unless the other side holds the master's key
    that the token names.
    """
    exact, tokens = _token_path(address), []
    for path in sorted(exact.parent.glob(f"*_{address.port}"), key=lambda path: (path != exact, path)):
        try:
            tokens.append(_read_token(path))
        except ClusterError:
            if path == exact:  # a damaged token of another cluster is no reason to fail
                raise
    return tokens


def sign_in(address: Address, token: str | None = None, timeout_s: float = 10.0) -> tuple[Access, Welcome]:
    """Find the token that the master accepts: the given one, `XPARL_TOKEN`, or a stored one."""
    from remote.wire.line import LineError  # late, so that these can load while an embedded cluster starts
    from remote.wire.messages import Hello, Welcome
    from remote.wire.session import Session

    failure: LineError | None = None
    for access in _candidates(address, token):
        try:
            with Session.with_master(address, access.token, timeout_s) as session:
                return access, session.ask(Hello(), Welcome)
        except LineError as error:
            if error.failure not in ("denied", "handshake"):
                raise
            failure = failure or error
    if failure is None:
        raise _no_token(address)
    if token is None and os.environ.get("XPARL_TOKEN"):
        raise LineError(f"{failure}. It came from XPARL_TOKEN", failure.failure)
    if token is None and not job_access():
        raise LineError(f"{failure}. To store another, run `xparl login {address}`", failure.failure)
    raise failure


def _no_token(address: Address) -> ClusterError:
    from remote.wire.line import LineError

    try:
        socket.create_connection(address.resolved(), timeout=4).close()
    except OSError as error:
        return LineError(f"the master at {address} is unreachable: {error.strerror or error}", "unreachable")
    return ClusterError(
        f"no token for the cluster at {address}. Get one from its owner (`xparl token` or `xparl token add NAME`), "
        f"then run `xparl login {address}` or set XPARL_TOKEN"
    )


def own_command(module: str) -> tuple[list[str], Path]:
    """How to run one of our modules in this very installation: the command, and the folder to start it in."""
    return [sys.executable, "-m", module], Path(__file__).absolute().parent.parent


def own_environment() -> dict[str, str]:
    """Our environment, for a process that starts in another folder."""
    env = dict(os.environ, XPARL_HOME=str(root()))
    if env.get("PYTHONPATH"):
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, env["PYTHONPATH"].split(os.pathsep)))
    if os.sep in env.get("XPARL_PYTHON", ""):
        env["XPARL_PYTHON"] = os.path.abspath(os.path.expanduser(env["XPARL_PYTHON"]))
    return env
