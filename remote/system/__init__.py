"""What xparl asks of Linux: processes, addresses, ports, shared memory and files."""
