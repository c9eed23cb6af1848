"""The options that say what a job needs."""
