"""The program's modules, and what importing them does."""
