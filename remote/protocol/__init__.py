"""What xparl's processes say to each other, and the records, limits and rules that they share. No I/O.
Start with `records.py`, then `messages/`."""
