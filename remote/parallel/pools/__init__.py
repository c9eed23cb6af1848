"""`remote.Pool` and `remote.Executor`, and the dispatcher that they share.

Start with `dispatcher.py`. It takes items from a `WorkQueue`, and sends them in batches to each `PoolActor`.
"""
