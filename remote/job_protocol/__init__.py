"""What a worker and its jobs' processes say to each other.

Start with `messages.py`.
"""
