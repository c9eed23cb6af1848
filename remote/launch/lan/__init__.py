"""Lets a machine offer itself on the local network, and join a cluster by invitation.
Start with `offering.py` for the offered machine, and with `inviting.py` for the cluster's owner."""
