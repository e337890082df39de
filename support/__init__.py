"""The plumbing. Nobody has to read it to understand training."""
