"""A client's decisions about the master and its actors, as state machines that do no I/O and read no clock.

Events go in as method calls, and `actions` come out for the I/O thread to carry out. Start with `phases`, which
explains an actor's life as a handle sees it, and then read `actor_state` and `client_state`.
"""
