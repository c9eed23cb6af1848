"""What any Python program loads when it starts inside a high job. This folder is put on its `PYTHONPATH`.

That interpreter may be old and may not have xparl, so these modules use only the standard library.
"""
