"""`remote.Pool` and `remote.Executor`, and the dispatcher that they share."""
