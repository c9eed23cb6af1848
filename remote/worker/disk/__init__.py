"""What a worker keeps on disk: jobs' folders and logs, bundles, and sockets.

Start with `job_folders.py`, which shows what is in a job's folder.
"""
