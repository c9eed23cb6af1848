"""Starting jobs' processes, watching them, and keeping their output."""
