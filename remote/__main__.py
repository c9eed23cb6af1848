"""`python -m remote` is the `xparl` command."""

from remote.cli import main

main()
