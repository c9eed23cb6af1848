"""The master: one record of who holds what, and the queue for the rest. It never loads a user's code."""
