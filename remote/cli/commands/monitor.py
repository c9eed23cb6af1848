"""`xparl monitor`: the URL that signs a user in to the web monitor."""

from urllib.parse import urlsplit

import click

from remote.cli.connecting import cluster_at
from remote.cli.flags import TEXT, address_option
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.system import host
from remote.system.host import Address


@click.command()
@click.option("--revoke", is_flag=True, help="Revoke your key instead, with every URL and sign-in that uses it.")
@click.option("--user", type=TEXT, metavar="NAME", help="With --revoke, for the cluster's owner: whose key.")
@address_option
def monitor(revoke: bool, user: str | None, address: Address | None) -> None:
    """Print the address that signs you in to the web monitor. It holds your monitor key, but not your token."""
    if user is not None and not (revoke and user):
        raise click.UsageError("--user needs a name, and --revoke.")
    with cluster_at(address) as cluster:
        if revoke:
            cluster.master.ask(m.RevokeMonitorKey(user or ""), m.Done)
            click.echo(f"Revoked the monitor key of {user or cluster.welcome.user}. `xparl monitor` prints a new URL.")
            return
        url = cluster.welcome.settings.monitor_url
        if url is None:
            raise ClusterError("this cluster has no monitor: it is an embedded one, or was started with --no_monitor")
        key = cluster.master.ask(m.GetMonitorKey(), m.MonitorKey).key
    click.echo(f"{url}/?key={key}")
    where = urlsplit(url)
    if host.is_loopback(str(where.hostname)):
        ssh_host = cluster.access.address.host
        if cluster.welcome.machine == host.machine_id():
            ssh_host = host.hostname()
        elif host.is_loopback(cluster.access.address.resolved().host):  # A tunnel hides the master's host name.
            ssh_host = "HOST"
        tunnel = f"ssh -N -L {where.port}:{where.netloc} {ssh_host}"
        click.echo(f"It listens only on the master's machine. From another, first run: {tunnel}", err=True)
