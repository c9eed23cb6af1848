"""What the master, the workers, the jobs and the clients share: messages, transport, credentials and values."""
