"""The formats on disk that several processes share: blobs, bundles, jobs' outputs and their receipts.

Start with `bundle.py` for the files that go to a job, and `job_outputs.py` for those that come back.
"""
