"""What every failing command owes its user."""


def refusal(machine, *args, **options):
    """Run `xparl`, which must fail with one message and no traceback. Gives that message."""
    result = machine.xparl(*args, check=False, **options)
    assert result.returncode in (1, 2), f"{args} exited with {result.returncode}:\n{result.stdout}\n{result.stderr}"
    assert "Traceback" not in result.stdout + result.stderr, result.stderr
    assert sum(line.startswith("Error: ") for line in result.stderr.splitlines()) == 1, result.stderr
    return result.stderr.partition("Error: ")[2].strip()
