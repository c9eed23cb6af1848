"""The web monitor, which is a process of its own and an ordinary client of the master.

Start with `server.py` for the process, and `app.py` for the web application. The browser's code is in `static/`.
"""
