"""What xparl needs from Linux: processes, addresses, ports, shared memory and files.

The modules are independent of each other. Start with `host.py`, which most packages use.
"""
