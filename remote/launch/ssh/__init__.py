"""`xparl launch ssh`: starts workers on other machines through ssh.
Start with `launcher.py`, which runs `remote_end.py` on each host."""
