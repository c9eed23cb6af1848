"""Machines that offer themselves on the local network, and join a cluster by invitation."""
