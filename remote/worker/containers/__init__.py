"""Running commands in Podman or Docker."""
