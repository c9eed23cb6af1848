"""Finding a master and talking to it and its workers, for clients and commands alike.

Start with `find_master.py`. Commands talk to the master through `master_client.py`."""
