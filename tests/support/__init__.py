"""What tests share: clusters, scripts and test hosts."""
