"""`xparl launch ssh`: starting workers on other machines through ssh."""
