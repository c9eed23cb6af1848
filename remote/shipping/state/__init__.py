"""The program's globals, and its changes to its modules, as each call must see them."""
