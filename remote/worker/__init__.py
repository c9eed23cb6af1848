"""The worker: offers one machine, and starts and watches its jobs. It never loads a user's code."""
