"""`xparl token` and `login`: the tokens that admit users and workers."""

import sys

import click

from remote.access import find_master
from remote.cli.connecting import cluster_at
from remote.cli.flags import ADDRESS, TEXT, address_option, json_option
from remote.cli.output import print_json, print_table
from remote.credentials.tokens import Token
from remote.home import stored_tokens
from remote.protocol import messages as m
from remote.system.host import Address


@click.group(invoke_without_command=True)
@address_option
@click.pass_context
def token(context: click.Context, address: Address | None) -> None:
    """Print your token or, as the cluster's owner, manage other people's."""
    context.default_map = {name: {"address": address} for name in token.commands}  # --address may come first too.
    if context.invoked_subcommand is None:
        with cluster_at(address) as cluster:
            click.echo(cluster.access.token.reveal())


@token.command()
@click.argument("name", type=TEXT)
@click.option("--worker", is_flag=True, help="A token that can only join as a worker.")
@address_option
def add(name: str, worker: bool, address: Address | None) -> None:
    """Make a token for NAME and print it. It cannot be shown again."""
    if len(name) > 64:
        raise click.BadParameter("a name has at most 64 characters")
    with cluster_at(address) as cluster:
        question = m.AddToken(name, "worker" if worker else "user")
        secret = cluster.master.ask(question, m.NewToken).secret
    click.echo(Token(question.role, cluster.access.token.master_key, secret).reveal())
    click.echo(
        "Give it only to someone you trust: jobs run as the worker's Unix user, "
        "so members and workers can run code as each other.",
        err=True,
    )


@token.command()
@click.argument("name", type=TEXT)
@address_option
def revoke(name: str, address: Address | None) -> None:
    """Revoke NAME's token at once. Their jobs and workers end."""
    with cluster_at(address) as cluster:
        cluster.master.ask(m.RevokeToken(name), m.Done)
    click.echo(f"Revoked the token of {name}.")


@token.command("list")
@address_option
@json_option
def list_tokens(address: Address | None, as_json: bool) -> None:
    """Show who has a token."""
    with cluster_at(address) as cluster:
        holders = cluster.master.ask(m.ListTokens(), m.Tokens).holders
    if as_json:
        print_json([{"name": holder.user, "role": holder.role} for holder in holders])
    else:
        print_table("Tokens", ("NAME", "ROLE"), ((holder.user, holder.role) for holder in holders))


@click.command()
@click.argument("address", type=ADDRESS)
def login(address: Address) -> None:
    """Check a token for the cluster at ADDRESS, and store both. It is asked for, or read from standard input."""
    if sys.stdin.isatty():
        text = click.prompt(f"Token for {address}", hide_input=True, err=True)
    else:
        text = sys.stdin.buffer.read(4096).decode(errors="replace")
    access, welcome = find_master.sign_in(address, text)
    stored_tokens.store_login(address, access.token)
    click.echo(f"Logged in to {address} as {welcome.user}.")
