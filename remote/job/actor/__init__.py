"""An actor's process. Start with `main.py`. Calls arrive in `call_server.py`, are scheduled by `call_loop.py`, and run
in `instance.py`. `process_setup.py` and `program.py` make the process resemble the client's.
"""
