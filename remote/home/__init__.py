"""`XPARL_HOME`: a user's stored tokens, daemon records and rescued files."""
