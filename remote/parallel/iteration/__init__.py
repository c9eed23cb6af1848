"""`remote.iterate`: rounds over data that stays with its actors."""
