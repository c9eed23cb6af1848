"""What a worker keeps on disk: jobs' folders, bundles and sockets."""
