"""Starting masters and workers as processes."""
