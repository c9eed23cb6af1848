"""The `xparl` commands. A file's name lists the commands in it: `xparl stop` is in `start_connect_stop.py`.
`status_watch.py` and `doctor_unfetched.py` are parts of `status` and `doctor`."""
