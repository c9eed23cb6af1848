"""Formats on disk that several processes share: blobs, bundles, jobs' outputs and their receipts."""
