"""The client's connections to the master, to workers and to actors.

`call_queue.py` carries the calls. `cluster_driver.py` and `actor_driver.py` run the state machines in `cluster/`.
"""
