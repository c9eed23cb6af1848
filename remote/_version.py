"""The release number, in a file that the build can read without importing anything."""

VERSION = "0.2.0"
