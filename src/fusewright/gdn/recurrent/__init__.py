"""The gated delta rule for a few tokens, in place on a pool of states."""
