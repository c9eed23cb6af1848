"""Connections between processes: ZeroMQ sockets, the event loop, sessions, the relay and reconnecting."""
