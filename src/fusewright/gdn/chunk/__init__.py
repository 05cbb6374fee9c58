"""The gated delta rule over whole sequences, in chunks of 64 tokens."""
